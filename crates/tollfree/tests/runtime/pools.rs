//! Groups, their pools, and their settings.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{panic, thread};

use rustix::thread::{CpuSet, gettid, sched_getaffinity};
use tollfree::net::UnixStream;
use tollfree::{Calls, Group, Pool, Wait, blocking};

use crate::support::*;

everywhere!(blocking_borrows_and_lets_siblings_run, clients_share_one_listener);

fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

fn blocking_borrows_and_lets_siblings_run(on: On) {
    on.run(|| {
        let (sender, receiver) = std::sync::mpsc::channel();
        spawn(move || sender.send(tollfree::sleep(SHORT_WAIT).is_ok()));
        let (mut slot, client) = (None, gettid());
        let place = &mut slot;
        blocking(move || *place = Some((receiver.recv(), gettid() != client)));
        assert_eq!(slot, Some((Ok(true), true)));
        let panic = panic::catch_unwind(|| blocking(|| panic!("on a worker"))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"on a worker"));
    });
}

fn clients_share_one_listener(on: On) {
    let listener = tollfree::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let answers = on.run_group(Group::new().clients(3), |client| {
        let callers =
            spawn_many(20, |_| move || read_byte(tollfree::net::TcpStream::connect(address).unwrap()).unwrap());
        listener.incoming().take(20).for_each(|stream| stream.unwrap().write_all(&[client as u8]).unwrap());
        join_all(callers)
    });
    assert_eq!([0, 1, 2].map(|client| answers.concat().iter().filter(|&&by| by == client).count()), [20; 3]);
}

#[test]
fn a_recall_leaves_the_call_of_another_clients_namesake_in_the_queue() {
    static STAGE: AtomicUsize = AtomicUsize::new(0);
    // It never sleeps, or the pool would replace the worker that calls it.
    let reach = |stage| (0..).take_while(|_| STAGE.load(Relaxed) < stage).for_each(|_: u64| thread::yield_now());
    let file = tollfree::fs::File::from(std::fs::File::open("/proc/self/exe").unwrap());
    let read = || errno(file.read_exact_at(&mut [0], 0));
    // Each client's first fiber has the same number.
    let outcomes = On::Uring.run_group(Group::new().clients(2).pool(Calls::ALL, Pool::threads(1)), |client| {
        if client == 0 {
            spawn(move || {
                blocking(move || {
                    STAGE.store(1, Relaxed);
                    reach(3)
                })
            });
            while STAGE.load(Relaxed) < 2 {
                pause();
            }
            let outcome = within(SHORT_WAIT, read);
            STAGE.store(3, Relaxed);
            outcome
        } else {
            reach(1);
            spawn(|| {
                pause();
                STAGE.store(2, Relaxed);
            });
            read()
        }
    });
    assert_eq!(outcomes, [Some(libc::ETIMEDOUT), None]);
}

#[test]
fn clients_are_named_and_pinned() {
    let cpus = allowed_cpus();
    let group = Group::new().name("web").clients(3).cpus(cpus.clone());
    let seen = On::Uring
        .run_group(group, |_| (thread::current().name().unwrap().to_owned(), allowed_cpus(), blocking(allowed_cpus)));
    for (index, seen) in seen.into_iter().enumerate() {
        assert_eq!(seen, (format!("web-{index}"), vec![cpus[index % cpus.len()]], cpus.clone()));
    }
}

#[test]
fn workers_have_their_cpus_and_priority() {
    let cpu = *allowed_cpus().last().unwrap();
    let group = Group::new().pool(Calls::BLOCKING, Pool::threads(2).cpus([cpu]).nice(19));
    let look = || (allowed_cpus(), rustix::process::getpriority_process(Some(gettid())).unwrap());
    assert_eq!(On::Uring.run_group(group, |_| blocking(look)), [(vec![cpu], 19)]);
}

#[test]
fn workers_that_compute_keep_to_the_concurrency_limit() {
    check_concurrency(&[]);
}

#[test]
fn workers_are_judged_rightly_where_no_file_can_be_opened() {
    check_concurrency(&[libc::SYS_openat]);
}

fn check_concurrency(refused: &[i64]) {
    // Alone, since a worker that waits for the process's memory map while other tests change it is blocked.
    passes_in_own_process(&[], || {
        let (inside, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let compute = || {
            most.fetch_max(inside.fetch_add(1, Relaxed) + 1, Relaxed);
            let start = Instant::now();
            while start.elapsed() < SHORT_WAIT {}
            inside.fetch_sub(1, Relaxed);
        };
        let group = Group::new().clients(4).pool(Calls::BLOCKING, Pool::threads(4).concurrency(1));
        let barrier = Barrier::new(4);
        refusing(refused, || {
            On::Uring.run_group(group, |_| (0..3).for_each(|_| blocking(compute)));
            let group = Group::new().clients(4).pool(Calls::BLOCKING, Pool::threads(1));
            On::Uring.run_group(group, |_| blocking(|| barrier.wait().is_leader()));
        });
        assert_eq!(most.into_inner(), 1);
    });
}

#[test]
fn a_blocked_worker_lets_another_run() {
    let group = Group::new().pool(Calls::BLOCKING, Pool::threads(1));
    On::Uring.run_group(group, |_| {
        let barrier = Arc::new(Barrier::new(20));
        let leaders = join_all(spawn_many(20, |_| {
            let barrier = barrier.clone();
            move || blocking(|| barrier.wait().is_leader())
        }));
        assert_eq!(leaders.iter().filter(|&&leader| leader).count(), 1);
    });
}

fn threads_named(prefix: &str) -> usize {
    let names =
        std::fs::read_dir("/proc/self/task").unwrap().map(|task| std::fs::read_to_string(task?.path().join("comm")));
    names.filter(|name| name.as_ref().is_ok_and(|name| name.starts_with(prefix))).count()
}

#[test]
fn calls_that_wait_for_ever_neither_starve_others_nor_hold_workers() {
    let folder = tempfile::tempdir().unwrap();
    let group = Group::new().name("starve").pool(Calls::ALL, Pool::threads(1));
    On::Uring.run_group(group, |_| {
        let (waiting, peers): (Vec<_>, Vec<_>) = (0..100).map(|_| UnixStream::pair().unwrap()).unzip();
        let readers: Vec<_> = waiting.into_iter().map(|socket| spawn(move || read_byte(socket).unwrap())).collect();
        pause();
        tollfree::fs::write(folder.path().join("file"), "served").unwrap();
        assert_eq!(tollfree::fs::read(folder.path().join("file")).unwrap(), b"served");
        assert!((2..50).contains(&threads_named("starve-worker")));
        peers.iter().for_each(|mut peer| peer.write_all(&[1]).unwrap());
        assert_eq!(join_all(readers), [1; 100]);
    });
}

#[test]
fn a_call_queued_behind_busy_workers_can_time_out() {
    let group = Group::new().pool(Calls::ALL, Pool::threads(1));
    On::Uring.run_group(group, |_| {
        let ((near, _far), stage) = (UnixStream::pair().unwrap(), Arc::new(AtomicUsize::new(0)));
        let seen = stage.clone();
        spawn(move || {
            blocking(|| {
                seen.store(1, Relaxed);
                while seen.load(Relaxed) == 1 {}
            })
        });
        while stage.load(Relaxed) == 0 {
            pause();
        }
        assert_eq!(errno(within(SHORT_WAIT, || read_byte(&near))), Some(libc::ETIMEDOUT));
        stage.store(2, Relaxed);
    });
}

#[test]
fn each_set_goes_to_its_own_pool() {
    /// Bytes that the calling thread has itself written to files.
    fn written() -> u64 {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap()
    }
    if !needs_io_uring() {
        return;
    }
    let file = tollfree::fs::File::from(tempfile::tempfile().unwrap());
    let write = |_| {
        // A polling thread takes its name only when it first runs.
        tollfree_runtime::io::nop().unwrap();
        (0..10).for_each(|_| file.write_all_at(&[0; 100_000], 0).unwrap());
        (blocking(written) >= 100_000, threads_named("iou-sqp") > 0)
    };
    let workers = || Group::new().pool(Calls::ALL, Pool::threads(1));
    passes_in_own_process(&[], || {
        assert_eq!(On::Uring.run_group(workers().pool(Calls::FILE, Pool::inline()), write), [(false, false)]);
        assert_eq!(On::Uring.run_group(workers().pool(Calls::NET, Pool::polled()), write), [(true, true)]);
    });
}

#[test]
fn clients_share_one_polling_thread_and_need_no_system_call() {
    if !needs_io_uring() {
        return;
    }
    passes_in_own_process(&[], || {
        let group = Group::new().clients(2).pool(Calls::NET, Pool::polled().wait(Wait::none()));
        let counters = group.counters();
        let pollers = On::Uring.run_group(group, |_| {
            join_all(spawn_many(50, |_| {
                let (mut near, _far) = UnixStream::pair().unwrap();
                move || (0..10).try_for_each(|_| near.write_all(&[0])).map(|()| drop(_far)).unwrap()
            }));
            threads_named("iou-sqp")
        });
        assert_eq!((pollers, counters.calls()), (vec![1, 1], 1000));
        assert!(counters.crossings() < 500, "{counters:?}");
    });
}

#[test]
fn a_wrong_setting_is_named_and_nothing_runs() {
    let (new, absent) = (Group::new, CpuSet::MAX_CPU - 1);
    let pool = |pool| new().pool(Calls::NET, pool);
    let fixed = Wait::all(Duration::from_secs(1));
    for (group, complaint) in [
        (new().clients(0), "at least one client"),
        (new().stack_size(100), "a stack of 100 bytes"),
        (new().stack_size(usize::MAX), "between 16 KiB and 1 GiB"),
        (new().name("a\0b"), "NUL"),
        (new().cpus([]), "empty"),
        (new().cpus([usize::MAX]), "there is no CPU"),
        (new().clients(2).cpus([allowed_cpus()[0], absent]), "cannot run on CPUs [1023]"),
        (pool(Pool::threads(0)), "at least one"),
        (pool(Pool::threads(1).concurrency(0)), "at least 1"),
        (pool(Pool::threads(1).nice(20)), "-20 to 19"),
        (pool(Pool::threads(1).cpus([allowed_cpus()[0], absent])), "CPU 1023 is not available"),
        (pool(Pool::polled().cpus([0, 1])), "exactly one CPU"),
        (pool(Pool::polled().nice(1)), "only a pool of threads"),
        (pool(Pool::inline().cpus([0])), "Group::cpus"),
        (new().pool(Calls::NET | Calls::BLOCKING, Pool::inline()), "Calls::BLOCKING"),
        (pool(Pool::inline().wait(Wait::any())).pool(Calls::FILE, Pool::inline().wait(fixed)), "share a wait mode"),
    ] {
        let error = try_run(group, |_| std::process::abort()).map(|_: Vec<()>| ()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(complaint), "{error}");
    }
}
