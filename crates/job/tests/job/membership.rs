//! Joining, being refused, and nodes that a program starts.

use std::io::ErrorKind::{AddrInUse, BrokenPipe, ConnectionReset, InvalidInput, NotFound};
use std::process::Command;
use std::thread;

use tollfree::job::{Event, Job, Reduction, Space};
use tollfree::mem::{Access, Departure, Import, Nodes, Region};

use crate::nodes::*;
use crate::support::*;
use crate::{hosts, primes};

#[test]
fn a_program_that_is_started_alone_is_a_job_of_one_and_leaves_nothing() {
    let role = role(|_| {
        let live = || {
            let (job, nodes, (_region, name)) =
                (Job::join().unwrap(), Nodes::join().unwrap(), exported(8, Access::Read));
            assert_eq!((job.node(), job.count(), nodes.id(), nodes.count()), (0, 1, 0, 1));
            Import::open(&format!("{}/{name}", nodes.addresses()[0])).unwrap();
            fails(Job::join(), AddrInUse, "has a node 0 already");
            let (team, mut pending) = (job.all(), job.start_receive(None, Some(1), []));
            job.send(0, 0, b"to itself").and_then(|()| team.barrier()).unwrap();
            Space::new(&team, &[1]).and_then(Space::close).unwrap();
            job.leave();
            blames(pending.wait(), 0, BrokenPipe, "has left the job");
            blames(team.barrier(), 0, BrokenPipe, "has left the job");
        };
        let before = (live(), holdings()).1;
        live();
        eventually(|| holdings().into_iter().zip(before).all(|(now, before)| now <= before));
    });
    let _dog = watchdog();
    role.start("").finish();
}

#[test]
fn open_waits_for_a_name() {
    let (_dog, name, region) = (watchdog(), name(), Region::new(24, Access::Read).unwrap());
    waits(|| Import::open_waiting(&name));
    fails(Import::open_waiting("no name"), InvalidInput, "use ASCII letters");
    thread::scope(|scope| {
        scope.spawn(|| (let_others_sleep(), region.export(&name).unwrap()));
        assert_eq!(Import::open_waiting(&name).unwrap().len(), 24);
    });
}

#[test]
fn a_refused_node_fails_those_that_wait_for_it_with_the_cause() {
    let role = role(|words| {
        let error = Job::join().unwrap_err().to_string();
        assert!(words.split('|').all(|words| error.contains(words)), "{words:?} is not in: {error}");
    });
    let _dog = watchdog();
    let [count, secret, job] =
        [("TOLLFREE_NODES", "4"), ("TOLLFREE_SECRET", "the-secret-of-other-tests"), ("TOLLFREE_JOB", "other")];
    let cases = [
        (1, 1, count, "nodes, not 4"),
        (2, 1, count, "nodes, not 4"),
        (2, 1, secret, secret.0),
        (2, 2, secret, secret.0),
        (2, 1, job, job.0),
    ];
    for (hosts, node, (variable, value), cause) in cases {
        let Some(cluster) = Cluster::new(hosts) else { continue };
        let root = Child::start(&mut cluster.node(&role, &format!("node {node} was refused|{cause}"), 0, 3));
        // Node 0 may exit before its refusal is out.
        let refused = Child::start(cluster.node(&role, "cannot join the job", node, 3).env(variable, value));
        [root, refused].into_iter().for_each(Child::finish);
    }
}

#[test]
fn a_program_starts_nodes_and_watches_them_join_and_leave() {
    let role = node_role(|job, part| {
        let program = || {
            let mut program = Command::new(std::env::current_exe().unwrap());
            program.args(std::env::args().skip(1)).env("TOLLFREE_TEST_ARGUMENT", "it's $HOME");
            program
        };
        if job.node() == 0 {
            fails(job.spawn(&mut Command::new("/nowhere")), NotFound, "cannot start \"/nowhere\"");
            blames(
                job.spawn(&mut Command::new("false")),
                2,
                ConnectionReset,
                "ended before it joined the job, with exit status: 1",
            );
            let mut login = Command::new("nsenter");
            login.arg(format!("--net={part}"));
            let mut first = if part.is_empty() {
                fails(job.spawn_over(login, &program()), InvalidInput, "needs node 0 to listen");
                job.spawn(&mut program()).unwrap()
            } else {
                job.spawn_over(login, &program()).unwrap()
            };
            assert_eq!(first.node(), 3);
            job.wait_for(3).unwrap();
            job.all().all_reduce(&mut [1], Reduction::Sum).unwrap();
            let events = [(); 3].map(|()| job.wait_event().unwrap());
            assert_eq!(events, [Event::Joined(3), Event::Joined(4), Event::Left(4, Departure::Closed)]);

            // This one learns of those that have been and gone.
            let mut last = job.spawn(&mut program()).unwrap();
            job.team([0, 3, 5]).unwrap().barrier().unwrap();
            job.receive(Some(3), None, &mut []).and_then(|_| job.receive(Some(5), None, &mut [])).unwrap();
            for spawned in [&mut first, &mut last] {
                spawned.kill().unwrap();
                assert!(!spawned.wait().unwrap().success());
                while job.wait_event().unwrap() != Event::Left(spawned.node(), Departure::Died) {}
            }
            return assert_eq!((job.nodes(), job.poll_event().unwrap()), (vec![0, 3, 4, 5], None));
        }
        assert_eq!(part, "it's $HOME");
        if job.node() == 3 {
            job.spawn(&mut program()).unwrap();
        }
        if job.node() < 5 {
            let mut sum = [1];
            job.team([0, 3, 4]).unwrap().all_reduce(&mut sum, Reduction::Sum).unwrap();
            assert_eq!(sum, [3]);
        }
        if job.node() != 4 {
            job.wait_for(4).and_then(|()| job.team([0, 3, 5])?.barrier()).unwrap();
            job.send(0, 0, &[]).and_then(|()| job.receive(Some(0), None, &mut [])).unwrap();
        }
    });
    let _dog = watchdog();
    role.start("").finish();
    let Some(cluster) = Cluster::new(2) else { return };
    let mut sleeper = cluster.on(1, Command::new("cat")).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let mut root = cluster.on(0, role.command(&format!("/proc/{}/ns/net", sleeper.id())));
    Child::start(root.env("TOLLFREE_LISTEN", format!("{}:0", hosts::ip(0)))).finish();
    sleeper.wait().unwrap();
}

#[test]
fn the_example_counts_primes_although_a_worker_dies() {
    everywhere(3, |job| match job.node() {
        0 => assert_eq!(primes::direct(job, 2).unwrap(), 17_984),
        1 => primes::work(job).unwrap(),
        _ => {
            // Node 0 may have finished without it.
            let _ = job.send(0, 0, &[0; 8]).and_then(|()| job.probe(Some(0), None));
            die()
        }
    });
}
