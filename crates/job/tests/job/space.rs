//! Shared virtual memory.

use std::io::ErrorKind::{ConnectionReset, InvalidInput};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{env, fs};

use tollfree::job::{Job, Reduction, Space};

use crate::nodes::*;
use crate::shared_memory::{KERNELS, workers};
use crate::support::*;

const PAGE: usize = 4096;

fn load(space: &Space, part: usize, offset: usize) -> u8 {
    assert!(offset < space.part(part).len());
    // SAFETY: it lies in the part, and the tests have no races.
    unsafe { space.part(part).cast::<u8>().add(offset).read_volatile() }
}

fn store(space: &Space, part: usize, offset: usize, byte: u8) {
    assert!(offset < space.part(part).len());
    // SAFETY: as in `load`.
    unsafe { space.part(part).cast::<u8>().add(offset).write_volatile(byte) }
}

#[test]
fn the_examples_give_their_threaded_answers_on_one_to_eight_nodes_without_privilege() {
    let role = node_role(|job, counts| {
        // Docker's default filter refuses the first, and its dropped capabilities can refuse the others.
        forbid(&[libc::SYS_userfaultfd, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
        for count in counts.split(' ').map(|count| count.parse().unwrap()).filter(|&count| job.node() < count) {
            for (kernel, size) in KERNELS.iter().zip([10_001, 4096, 211]) {
                if let Some(run) = workers::on_nodes(kernel, size, &job.team(0..count).unwrap()).unwrap() {
                    assert!(
                        run.answer == workers::on_threads(kernel, size, count).unwrap(),
                        "{} on {count}",
                        kernel.name
                    );
                    assert!((kernel.is_right)(&run.answer, size), "{} on {count}", kernel.name);
                    assert_eq!((run.faults > 0, run.bytes > 0), (count > 1, count > 1));
                }
            }
        }
    });
    for (hosts, counts) in [(1, "1 2 3 4 5"), (1, "6 7 8"), (3, "2 8")] {
        let (_dog, Some(cluster)) = (watchdog(), Cluster::new(hosts)) else { continue };
        cluster.start(&role, counts, counts[counts.len() - 1..].parse().unwrap()).into_iter().for_each(Child::finish);
    }
}

/// A race-free program, which its seed determines, and its sequential model.
///
/// Between two barriers each byte belongs to one worker, to one lock, or to nobody, when all may read it. Neighbouring
/// bytes have different owners. A critical section takes its lock's next turn, and records in its memory which worker
/// it was. So each worker can replay, in order, the sections that came before its own, and must find what they left.
struct Program<'a> {
    space: &'a Space,
    seed: u64,
    workers: usize,
}

const BYTES: usize = 6 * PAGE + 100;
const LOCKS: usize = 3;
const PHASES: usize = 5;
const SECTIONS: usize = 6;
/// In the second part, for each phase and lock: how many turns there have been, and whose each was.
const LOG: usize = 128;

impl Program<'_> {
    fn random(&self, key: [usize; 4], below: usize) -> usize {
        key.iter().fold(self.seed, |sum, &part| workers::mix(sum ^ (part as u64) << 32)) as usize % below
    }

    /// Some bytes of an owner's: the workers come first, then the locks, and then nobody.
    fn bytes(&self, phase: usize, owner: usize, key: usize) -> Vec<usize> {
        let (owners, grain) = (self.workers + LOCKS + 1, [1, 3, 8, 1000][self.random([phase, 0, 0, 0], 4)]);
        let (shift, places) = (self.random([phase, 0, 0, 1], owners), 8 * owners);
        let places = (0..places).map(|index| self.random([phase, owner, key, 2 + index], BYTES));
        places.filter(|offset| (offset / grain + shift) % owners == owner).collect()
    }

    /// One step of an owner's, on the model. If it `is_real`, it first compares and then writes the space too.
    fn step(&self, model: &mut [u8], (phase, owner, key): (usize, usize, usize), is_real: bool) {
        let mut carry = key as u8;
        for offset in self.bytes(phase, owner, key) {
            assert!(
                !is_real || load(self.space, 0, offset) == model[offset],
                "seed {}: byte {offset} in phase {phase}",
                self.seed
            );
            carry = carry.wrapping_mul(31).wrapping_add(model[offset]) ^ 1;
            if owner < self.workers + LOCKS {
                model[offset] = carry;
                is_real.then(|| store(self.space, 0, offset, carry));
            }
        }
    }

    /// Replays a lock's sections that the model has not had yet.
    fn catch_up(&self, model: &mut [u8], phase: usize, lock: usize, done: &mut usize) -> usize {
        let log = (phase * LOCKS + lock) * LOG;
        let turns = usize::from(load(self.space, 1, log));
        for turn in std::mem::replace(done, turns)..turns {
            let worker = usize::from(load(self.space, 1, log + 1 + turn));
            self.step(model, (phase, self.workers + lock, turn * self.workers + worker), false);
        }
        log
    }

    fn run(&self, worker: usize, barrier: impl Fn()) {
        let mut model = vec![0; BYTES];
        for phase in 0..PHASES {
            let (mut done, lock_of) =
                ([0; LOCKS], |worker, section| self.random([phase, worker, section, 1000], LOCKS));
            for section in 0..SECTIONS {
                self.step(&mut model, (phase, worker, section), true);
                self.step(&mut model, (phase, self.workers + LOCKS, section), true);
                let lock = lock_of(worker, section);
                let _guard = self.space.lock(lock as u64).unwrap();
                let (log, turn) = (self.catch_up(&mut model, phase, lock, &mut done[lock]), done[lock]);
                self.step(&mut model, (phase, self.workers + lock, turn * self.workers + worker), true);
                done[lock] += 1;
                store(self.space, 1, log + 1 + turn, worker as u8);
                store(self.space, 1, log, done[lock] as u8);
            }
            barrier();
            (0..LOCKS).for_each(|lock| _ = self.catch_up(&mut model, phase, lock, &mut done[lock]));
            assert_eq!(done.iter().sum::<usize>(), self.workers * SECTIONS, "seed {}: a section was lost", self.seed);
            for (other, section) in
                (0..self.workers).flat_map(|other| (0..SECTIONS).map(move |section| (other, section)))
            {
                (other != worker).then(|| self.step(&mut model, (phase, other, section), false));
            }
        }
        assert!((0..BYTES).all(|offset| load(self.space, 0, offset) == model[offset]), "seed {}", self.seed);
    }
}

/// `SPACE_SEEDS` runs more.
#[test]
fn seeded_race_free_programs_agree_with_a_sequential_model() {
    everywhere(4, |job| {
        for seed in 0..env::var("SPACE_SEEDS").map_or(6, |count| count.parse().unwrap()) {
            let (nodes, threads) = (2 + seed as usize % 3, 1 + seed as usize % 2);
            let Ok(team) = job.team(0..nodes) else { continue };
            let space = Space::new(&team, &[BYTES, PHASES * LOCKS * LOG]).unwrap();
            let (program, local) =
                (Program { space: &space, seed, workers: nodes * threads }, tollfree::sync::Barrier::new(threads));
            let work = |thread: usize| {
                program.run(job.node() * threads + thread, || {
                    local.wait().unwrap();
                    (thread == 0).then(|| space.barrier().unwrap());
                    local.wait().unwrap();
                });
            };
            concurrently(job, threads, work);
            space.close().unwrap();
        }
    });
}

#[test]
fn a_write_travels_along_a_chain_of_locks_and_to_no_node_outside_it() {
    everywhere(4, |job| {
        let (team, own) = (job.all(), job.node());
        let space = Space::new(&team, &[4 * PAGE]).unwrap();
        let mut address = [space.part(0).addr(), !space.part(0).addr()].map(|address| address as u64);
        team.all_reduce(&mut address, Reduction::Or).unwrap();
        assert_eq!(address[0] & address[1], 0);
        // Node 0 writes node 1's page. Node 2 shares no lock with it.
        if own == 0 {
            store(&space, 0, PAGE, 7);
        } else {
            job.receive(Some(own - 1), None, &mut []).unwrap();
        }
        [&[1][..], &[1, 2], &[2], &[3]][own].iter().for_each(|&lock| space.lock(lock).unwrap().unlock().unwrap());
        assert_eq!((load(&space, 0, PAGE), space.paging().fetched_bytes > 0), (if own < 3 { 7 } else { 0 }, own == 2));
        job.send((own + 1) % 4, 0, &[]).unwrap();
        team.barrier().and_then(|()| space.close()).unwrap();
    });
}

#[test]
fn deadlines_leave_locks_and_barriers_usable_and_messages_take_shared_bytes() {
    everywhere(2, |job| {
        const LEN: usize = 200_000;
        let (team, own) = (job.all(), job.node());
        fails(Space::new(&team, &[1 + own]), InvalidInput, "different lengths");
        fails(Space::new(&team, &[usize::MAX, 1]), InvalidInput, "bytes in all");
        let space = Space::new(&team, &[LEN, LEN]).unwrap();
        let guard = (own == 0).then(|| space.lock(u64::MAX).unwrap());
        team.barrier().unwrap();
        if own == 1 {
            waits(|| space.lock(u64::MAX));
            // SAFETY: only this node uses the part before the barrier.
            unsafe { (*space.part(0)).copy_from_slice(&pattern(1, LEN)) };
            waits(|| space.barrier());
        }
        team.barrier().unwrap();
        drop(guard);
        space.lock(u64::MAX).map(drop).and_then(|()| space.barrier()).unwrap();
        // SAFETY: between barriers, one node reads the first part, and the other writes the second.
        unsafe {
            if own == 0 {
                job.send(1, 0, &*space.part(0))
            } else {
                job.receive(None, None, &mut *space.part(1)).map(drop)
            }
            .unwrap();
            space.barrier().unwrap();
            assert!(*space.part(1) == pattern(1, LEN));
        }
        team.barrier().unwrap();
        blames(
            if own == 0 { space.barrier() } else { space.close() },
            1,
            InvalidInput,
            "closed the space while node 0 waited",
        );
    });
}

#[test]
fn scattered_writes_outlast_the_kernels_limit_on_mappings() {
    let limit: usize = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    let role = node_role(|job, _| {
        const PAGES: usize = 3000;
        let space = Space::new(&job.all(), &[PAGES * PAGE]).unwrap();
        // Uses up all but a thousand of the process's mappings, with pages that differ from their neighbours.
        let count = limit - 1000 - fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        // SAFETY: it maps new memory, and changes only that.
        let filler = unsafe {
            let filler =
                libc::mmap(std::ptr::null_mut(), count * PAGE, 0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
            (1..count)
                .step_by(2)
                .for_each(|page| assert_eq!(libc::mprotect(filler.add(page * PAGE), PAGE, libc::PROT_READ), 0));
            filler
        };
        (0..PAGES).step_by(3).for_each(|page| store(&space, 0, page * PAGE + job.node(), page as u8));
        // SAFETY: nothing uses it.
        unsafe { libc::munmap(filler, count * PAGE) };
        space.barrier().unwrap();
        assert!((0..PAGES).all(|page| load(&space, 0, page * PAGE + 1 - job.node()) == if page % 3 == 0 { page as u8 } else { 0 }));
        space.close().unwrap();
    });
    // Some systems allow so many that using them up would take minutes.
    if limit < 100_000 {
        Cluster::new(1).unwrap().run(&role, 2);
    }
}

fn fail_by_node_2(job: &Job, how: &str) {
    let space = Space::new(&job.all(), &[3 * PAGE]).unwrap();
    let guard = (job.node() == 2).then(|| (store(&space, 0, 2 * PAGE, 1), space.lock(0).unwrap()));
    space.barrier().unwrap();
    if job.node() == 2 {
        (0..2).for_each(|node| _ = job.receive(Some(node), None, &mut []).unwrap());
        return if how == "died" { die() } else { std::mem::forget(guard) };
    }
    job.send(2, 0, &[]).unwrap();
    blames(if job.node() == 0 { space.barrier() } else { space.lock(0).map(drop) }, 2, ConnectionReset, how);
    blames(space.lock(1), 2, ConnectionReset, how);
    if job.node() == 1 {
        job.receive(Some(2), None, &mut []).unwrap_err();
        load(&space, 0, 2 * PAGE);
    }
}

#[test]
fn a_node_that_dies_or_drops_the_space_ends_the_job_by_name() {
    let role = node_role(fail_by_node_2);
    for (cluster, how) in
        ["died", "dropped the space"].into_iter().flat_map(|how| Cluster::both(2).map(move |it| (it, how)))
    {
        let (_dog, others) = (watchdog(), [0, 2].map(|node| Child::start(&mut cluster.node(&role, how, node, 3))));
        let output = cluster.node(&role, how, 1, 3).output().unwrap();
        let line = format!("tollfree: a page of shared virtual memory cannot be had: node 2 {how}");
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(&line),
            "{output:?}"
        );
        others.into_iter().for_each(Child::finish);
    }
}

#[test]
fn a_fault_outside_the_space_is_still_a_crash() {
    let role = node_role(|job, _| {
        let space = Space::new(&job.all(), &[PAGE]).unwrap();
        // SAFETY: none. The process is meant to end here, and to leave no core.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            space.part(0).cast::<u8>().wrapping_add(1 << 20).write_volatile(1);
        }
    });
    let _dog = watchdog();
    assert_eq!(role.command("").stdout(Stdio::null()).status().unwrap().signal(), Some(libc::SIGSEGV));
}
