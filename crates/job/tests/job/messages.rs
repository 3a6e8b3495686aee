//! Tagged messages.

use std::fs;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidInput};
use std::time::{Duration, Instant};

use tollfree::job::{Event, Job};
use tollfree::mem::Departure;

use crate::nodes::*;
use crate::support::*;

const SIZES: [usize; 12] = [0, 1, 8, 80, 81, 4096, 32_768, 32_769, 65_535, 65_537, 1 << 20, (5 << 20) + 3];
const LONG: usize = 300_000;

#[track_caller]
fn expect(job: &Job, from: usize, tag: u64, bytes: &[u8]) {
    let mut buffer = vec![0; bytes.len() + 1];
    let envelope = job.receive(Some(from), Some(tag), &mut buffer).unwrap();
    assert_eq!((envelope.node, envelope.tag, envelope.len), (from, tag, bytes.len()));
    assert!(buffer.pop() == Some(0) && buffer == bytes, "the {} bytes differ", bytes.len());
}

fn exchange_all_sizes(job: &Job) {
    let (own, count) = (job.node(), job.count());
    for (size, step) in SIZES.into_iter().flat_map(|size| [(size, 0), (size, 1)]) {
        let mut sending = job.start_send((own + step) % count, size as u64, pattern(own as u64, size));
        let from = (own + count - step) % count;
        expect(job, from, size as u64, &pattern(from as u64, size));
        assert_eq!(sending.wait().unwrap().len, size);
    }
}

/// Yama keeps siblings out of each other's memory.
fn may_reach_siblings() -> bool {
    rustix::process::geteuid().is_root()
        || !fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0")
}

#[test]
fn messages_of_every_size_arrive_and_long_ones_are_not_copied() {
    everywhere(3, |job| {
        exchange_all_sizes(job);
        let short: usize = SIZES.into_iter().filter(|&size| size <= 32 << 10).sum();
        assert!(job.traffic().copied_bytes == 2 * short as u64 || !may_reach_siblings() || is_on_rxm());
    });
}

#[test]
fn long_messages_go_in_pieces_where_the_direct_ways_are_refused() {
    let role = node_role(|job, _| {
        // Node 1 may still read node 0's memory, but must then do without its help.
        forbid(&[libc::SYS_process_vm_writev, libc::SYS_process_vm_readv][..2 - job.node()]);
        job.all().barrier().unwrap();
        exchange_all_sizes(job);
        assert!(job.traffic().copied_bytes > 6 << 20);
    });
    for cluster in Cluster::both(2) {
        let start = |node| Child::start(cluster.node(&role, "", node, 2).env("TOLLFREE_MAX_REGISTERED", "0"));
        let _dog = watchdog();
        [0, 1].map(start).into_iter().for_each(Child::finish);
    }
}

#[test]
fn wildcards_take_each_senders_messages_in_order_and_tags_pick_among_them() {
    everywhere(3, |job| {
        let size = |index: u64| if index % 50 == 7 { LONG } else { index as usize };
        if job.node() > 0 {
            let start = |index| job.start_send(0, index, pattern(index, size(index)));
            return (0..200).map(start).collect::<Vec<_>>().iter_mut().for_each(|sending| _ = sending.wait().unwrap());
        }
        expect(job, 2, 199, &pattern(199, 199));
        assert_eq!(job.receive(None, Some(199), &mut [0; 199]).unwrap().node, 1);
        let (mut next, mut buffer) = ([0; 3], vec![0; LONG]);
        for _ in 0..2 * 199 {
            let envelope = job.receive(None, None, &mut buffer).unwrap();
            assert_eq!(envelope.tag, next[envelope.node]);
            assert!(buffer[..envelope.len] == pattern(envelope.tag, size(envelope.tag)));
            next[envelope.node] += 1;
        }
        fails(job.receive(None, None, &mut []), BrokenPipe, "every other node has left");
        blames(job.send(1, 0, &[]), 1, BrokenPipe, "has left the job");
    });
}

#[test]
fn a_short_buffer_a_deadline_and_a_cancel_lose_no_message() {
    everywhere(2, |job| {
        let team = job.all();
        fails(job.send(2, 0, &[]), InvalidInput, "no node 2 has joined");
        fails(job.receive(Some(usize::MAX), None, &mut []), InvalidInput, "has joined the job");
        if job.node() == 1 {
            team.barrier().unwrap();
            job.send(0, 1, b"twelve bytes").unwrap();
            // This one is given up, and so must come from a copy.
            let mut bytes = pattern(2, LONG);
            let mut sending = job.start_send(0, 2, bytes);
            waits(|| sending.wait());
            bytes = sending.into_buffer();
            bytes.fill(0);
            team.barrier().unwrap();
            return team.barrier().unwrap();
        }
        waits(|| job.receive(None, None, &mut [0; 99]));
        assert_eq!((job.try_probe(None, None).unwrap(), job.start_receive(None, None, [0; 99]).cancel()), (None, None));
        let mut posted = job.start_receive(Some(1), Some(1), [0; 11]);
        assert!(!posted.is_done());
        team.barrier().unwrap();
        fails(posted.wait(), InvalidInput, "from node 1 with the tag 1 has 12 bytes, and the buffer only 11");
        team.barrier().unwrap();
        fails(job.receive(None, Some(2), &mut [0; 99]), InvalidInput, "has 300000 bytes");
        assert_eq!(job.probe(None, None).unwrap().len, 12);
        expect(job, 1, 1, b"twelve bytes");
        expect(job, 1, 2, &pattern(2, LONG));
        team.barrier().unwrap();
    });
}

#[test]
fn unexpected_messages_are_bounded_and_hold_up_no_collective() {
    everywhere(2, |job| {
        const COUNT: u64 = 600;
        if job.node() == 0 {
            job.all().barrier().unwrap();
            job.all().barrier().unwrap();
            return (0..COUNT).for_each(|tag| expect(job, 1, tag, &pattern(tag, 16 << 10)));
        }
        let mut sends: Vec<_> = (0..COUNT).map(|tag| job.start_send(0, tag, pattern(tag, 16 << 10))).collect();
        sends[190].wait().unwrap();
        job.all().barrier().unwrap();
        waits(|| sends[256].wait());
        job.all().barrier().unwrap();
        sends.iter_mut().for_each(|sending| _ = sending.wait().unwrap());
    });
}

#[test]
fn what_was_started_goes_on_while_the_program_makes_no_call() {
    let role = node_role(|job, _| {
        if job.node() == 1 {
            job.send(0, 1, &pattern(1, LONG)).unwrap();
            (0..40).for_each(|_| expect(job, 0, 2, &pattern(2, 30_000)));
            return signal();
        }
        let mut receiving = job.start_receive(Some(1), None, vec![0; LONG]);
        let _sends: Vec<_> = (0..40).map(|_| job.start_send(1, 2, pattern(2, 30_000))).collect();
        linger();
        assert!(receiving.wait().is_ok() && receiving.into_buffer() == pattern(1, LONG));
    });
    for cluster in Cluster::both(2) {
        let (_dog, mut nodes) = (watchdog(), cluster.start(&role, "", 2));
        nodes.iter_mut().for_each(Child::await_signal);
        nodes.into_iter().for_each(Child::finish);
    }
}

#[test]
fn short_sends_and_leaving_wait_for_no_call_of_the_receivers() {
    let role = node_role(|job, _| {
        let bytes = pattern(0, 32 << 10);
        if job.node() == 1 {
            return (0..90).for_each(|_| job.send(0, 0, &bytes).unwrap());
        }
        linger();
        (0..90).for_each(|_| expect(job, 1, 0, &bytes));
        job.send(0, 1, b"to itself").unwrap();
        job.receive(Some(1), None, &mut []).unwrap_err();
        job.send(0, 1, b"to itself").unwrap();
        (0..2).for_each(|_| assert_eq!(job.receive(None, None, &mut [0; 9]).unwrap().node, 0));
    });
    for cluster in Cluster::both(2) {
        let (_dog, nodes) = (watchdog(), cluster.start(&role, "", 2));
        nodes.into_iter().rev().for_each(Child::finish);
    }
}

#[test]
fn threads_and_fibers_share_a_job() {
    everywhere(2, |job| {
        let converse = |tag: u64| {
            for round in 0..60 {
                let bytes = pattern(tag + round, if round % 20 == 0 { 100_000 } else { 100 });
                if job.node() == 0 {
                    job.send(1, tag, &bytes).unwrap();
                }
                expect(job, 1 - job.node(), tag, &bytes);
                if job.node() == 1 {
                    job.send(0, tag, &bytes).unwrap();
                }
            }
        };
        concurrently(job, 4, |tag| converse(tag as u64));
    });
}

#[test]
fn a_death_fails_every_call_that_depends_on_that_node_and_no_other() {
    everywhere(3, |job| {
        let other = 1 - job.node().min(1);
        if job.node() == 2 {
            job.send(0, 5, b"last words").unwrap();
            let _lost = job.start_send(0, 6, pattern(0, LONG));
            (0..2).for_each(|node| expect(job, node, 0, &[]));
            die();
        }
        let mut pending = [job.start_send(2, 9, vec![1; LONG]), job.start_receive(Some(2), Some(9), vec![])];
        let mut wildcard = job.start_receive(None, Some(9), vec![]);
        if job.node() == 0 {
            job.probe(Some(2), Some(6)).unwrap();
        }
        job.send(2, 0, &[]).unwrap();
        blames(job.all().barrier(), 2, ConnectionReset, "died");
        pending
            .iter_mut()
            .chain([&mut wildcard])
            .for_each(|pending| blames(pending.wait(), 2, ConnectionReset, "died"));
        blames(job.send(2, 0, &[]), 2, ConnectionReset, "died");
        blames(job.open(2, "never"), 2, ConnectionReset, "died");
        if job.node() == 0 {
            expect(job, 2, 5, b"last words");
            blames(job.receive(Some(2), None, &mut vec![0; LONG]), 2, ConnectionReset, "died");
        }
        blames(job.probe(Some(2), None), 2, ConnectionReset, "died");
        assert!((0..3).any(|_| job.wait_event().unwrap() == Event::Left(2, Departure::Died)));

        job.send(other, 1, b"still here").unwrap();
        assert_eq!(job.receive(None, None, &mut [0; 10]).unwrap().node, other);
        job.team([0, 1]).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_node_that_drops_its_job_fails_one_wildcard() {
    let role = role(|_| {
        let job = Job::join().unwrap();
        match job.node() {
            0 => {
                blames(job.receive(Some(2), None, &mut []), 2, ConnectionReset, "ended without leaving the job");
                blames(job.receive(None, None, &mut []), 2, ConnectionReset, "ended without leaving the job");
                waits(|| job.receive(None, None, &mut []));
                job.send(1, 0, &[]).unwrap();
            }
            1 => expect(&job, 0, 0, &[]),
            _ => {}
        }
    });
    Cluster::both(2).for_each(|cluster| cluster.run(&role, 3));
}

#[test]
fn a_host_that_is_cut_off_fails_a_receive_and_a_send() {
    let role = node_role(|job, _| {
        let other = 1 - job.node();
        job.all().barrier().unwrap();
        let mut sending = job.start_send(other, 1, pattern(0, LONG));
        linger();
        let deadline = Instant::now() + Duration::from_secs(100);
        blames(
            tollfree::with_deadline(deadline, || job.receive(Some(other), Some(0), &mut [])),
            other,
            ConnectionReset,
            "died",
        );
        blames(sending.wait(), other, ConnectionReset, "died");
    });
    let Some(cluster) = Cluster::new(2) else { return };
    let mut nodes = [0, 1].map(|node| Child::start(cluster.node(&role, "", node, 2).env("TOLLFREE_NODE_TIMEOUT", "4")));
    nodes.iter_mut().for_each(Child::await_signal);
    cluster.network().unwrap().unplug(1);
    nodes.into_iter().for_each(Child::finish);
}
