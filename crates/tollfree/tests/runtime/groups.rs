//! Stopping a group, spawning on its clients, attaching to it, and opening it by name.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use tollfree::sync::{Counter, Flag, channel};
use tollfree::{Group, GroupHandle, Monitor, is_cancellation, shielded, sleep};

use crate::support::*;

everywhere!(stopping_cancels_every_fiber_but_lets_it_clean_up, fibers_are_spawned_joined_and_cancelled_from_anywhere);

fn wait_for_ever() -> bool {
    is_cancellation(&sleep(FOR_EVER).unwrap_err())
}

fn stopping_cancels_every_fiber_but_lets_it_clean_up(on: On) {
    let (group, waiting, cancelled) = (Group::new().clients(3), Counter::new(), AtomicUsize::new(0));
    let handle = group.handle();
    thread::scope(|threads| {
        threads.spawn(|| waiting.wait(3).map(|()| handle.stop()));
        on.run_group(group, |_| {
            let (mut near, far) = tcp_pair();
            let detached = spawn(wait_for_ever);
            let in_scope = tollfree::scope(|scope| {
                scope.spawn(|| read_byte(&far).map(drop))?;
                waiting.add(1)
            });
            assert!(is_cancellation(&in_scope.unwrap_err()));
            assert!(detached.join().unwrap() && spawn(wait_for_ever).join().unwrap());
            shielded(|| tollfree::scope(|scope| scope.spawn(|| near.write_all(b"!")))).unwrap();
            assert_eq!(shielded(|| read_byte(&far)).unwrap(), b'!');
            cancelled.fetch_add(1, Relaxed);
        });
    });
    assert_eq!(cancelled.into_inner(), 3);
}

#[test]
fn a_group_that_was_stopped_before_its_run_starts_cancelled() {
    let group = Group::new().clients(2);
    group.handle().stop();
    assert_eq!(try_run(group, |_| wait_for_ever()).unwrap(), [true; 2]);
}

#[test]
fn one_clients_failure_stops_the_rest_and_is_the_one_reported() {
    let run = |fail: fn() -> io::Result<()>| {
        // SAFETY: no fiber keeps a reference in a thread-local.
        watched(|| unsafe {
            Group::new().clients(3).try_run(|client| if client == 2 { fail() } else { sleep(FOR_EVER) })
        })
    };
    assert_eq!(run(|| Err(io::Error::other("no disk"))).unwrap_err().to_string(), "no disk");
    let panic = std::panic::catch_unwind(|| run(|| panic!("a bug"))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"a bug"));
    // SAFETY: as above.
    assert_eq!(unsafe { Group::new().clients(2).try_run(Ok) }.unwrap(), [0, 1]);
}

fn fibers_are_spawned_joined_and_cancelled_from_anywhere(on: On) {
    let (group, done) = (Group::new().name("far").clients(2), Flag::new());
    let handle = group.handle();
    let thread_name = || thread::current().name().unwrap().to_owned();
    thread::scope(|threads| {
        threads.spawn(|| {
            // Client 1 has no fiber of its own by then, or has yet to start.
            assert_eq!(handle.spawn_on(1, thread_name).unwrap().join().unwrap(), "far-1");
            let sleeper = handle.spawn_on(1, wait_for_ever).unwrap();
            assert!(!sleeper.is_finished());
            thread::spawn(move || (sleeper.cancel(), assert!(sleeper.join().unwrap()))).join().unwrap();
            assert!(handle.spawn_on(0, || panic!("far away")).unwrap().join().is_err());
            assert_eq!(handle.spawn_on(2, || ()).unwrap_err().kind(), ErrorKind::InvalidInput);
            done.set(()).unwrap();
        });
        on.run_group(group, |client| {
            let own = GroupHandle::current().unwrap();
            assert_eq!(own.spawn_on(1 - client, thread_name).unwrap().join().unwrap(), format!("far-{}", 1 - client));
            if client == 0 {
                done.wait().unwrap();
            }
        });
    });
    assert_eq!(handle.spawn_on(0, || ()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert!(GroupHandle::current().is_none());
}

#[test]
fn a_spawn_that_races_the_groups_end_runs_or_is_refused() {
    for _ in 0..100 {
        let group = Group::new().clients(2);
        let handle = group.handle();
        let spawner = thread::spawn(move || {
            let spawned = (0..20).map_while(|count| Some((count, handle.spawn_on(count % 2, move || count).ok()?)));
            spawned.for_each(|(count, fiber)| assert_eq!(fiber.join().unwrap(), count));
        });
        try_run(group, |_| ()).unwrap();
        watched(|| spawner.join().unwrap());
    }
}

#[test]
fn a_group_that_never_runs_refuses_those_who_wait_for_it() {
    let group = Group::new();
    let handle = group.handle();
    let spawner = thread::spawn(move || handle.spawn_on(0, || ()).unwrap_err().kind());
    drop(group);
    assert_eq!(watched(|| spawner.join().unwrap()), ErrorKind::BrokenPipe);
}

#[test]
fn a_thread_attaches_shares_the_group_and_leaves() {
    let (group, attached) = (Group::new().name("host"), Flag::new());
    let (handle, counters) = (group.handle(), group.counters());
    thread::scope(|threads| {
        threads.spawn(|| {
            let own = thread::current().id();
            for _ in 0..3 {
                let work = || {
                    let (mut near, far) = tcp_pair();
                    let reader = spawn(move || (read_byte(&far).unwrap(), thread::current().id()));
                    near.write_all(b"x").unwrap();
                    assert_eq!(reader.join().unwrap(), (b'x', own));
                    // SAFETY: it is refused.
                    assert_eq!(unsafe { handle.attach(|| ()) }.unwrap_err().kind(), ErrorKind::InvalidInput);
                    tollfree::blocking(|| thread::current().name().unwrap().to_owned())
                };
                // SAFETY: no fiber keeps a reference in a thread-local, here and below.
                assert_eq!(unsafe { handle.attach(work) }.unwrap(), "host-worker");
                assert!(tollfree::spawn(|| ()).is_err());
            }
            let outlive_the_clients = || {
                attached.set(()).unwrap();
                pause();
                handle.spawn_on(0, || GroupHandle::current().unwrap().stop()).unwrap();
                wait_for_ever()
            };
            // SAFETY: as above.
            assert!(unsafe { handle.attach(outlive_the_clients) }.unwrap());
        });
        try_run(group, |_| attached.wait().map(drop).unwrap()).unwrap();
    });
    assert!(counters.calls() >= 12, "{counters:?}");
}

#[test]
fn another_process_opens_a_group_by_its_name() {
    const NAME: &str = "TOLLFREE_TEST_GROUP";
    let look = || {
        let (name, parent) = (std::env::var(NAME).unwrap(), std::os::unix::process::parent_id());
        for monitor in [Monitor::open(&name).unwrap(), Monitor::open_in(parent, &name).unwrap()] {
            assert_eq!((monitor.process(), monitor.clients(), monitor.is_running()), (parent, 2, true));
            while (monitor.fibers(), monitor.calls() >= 2) != (6, true) {
                pause();
            }
            assert!(monitor.crossings() > 0);
        }
        assert_eq!(Monitor::open(&format!("{name}-not")).unwrap_err().kind(), ErrorKind::NotFound);
    };
    if std::env::var_os(NAME).is_some() {
        return passes_in_own_process(&[], look);
    }
    let name = format!("named-{}", std::process::id());
    let (group, (report, ready)) = (Group::new().name(&name).clients(2), channel(2));
    let handle = group.handle();
    let running = thread::spawn(move || {
        try_run(group, |_| {
            let _fibers = (spawn_many(2, |_| wait_for_ever), tcp_pair());
            report.send(()).unwrap();
            wait_for_ever()
        })
    });
    assert_eq!(ready.iter().take(2).count(), 2);
    passes_in_own_process(&[(NAME, &name)], look);
    let monitor = Monitor::open_in(std::process::id(), &name).unwrap();
    handle.stop();
    running.join().unwrap().unwrap();
    assert!(!monitor.is_running());
}
