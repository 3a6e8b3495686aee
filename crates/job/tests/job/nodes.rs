//! Running a test's code on the nodes of a job.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::process::Command;

use tollfree::job::{Job, failed_node};

use crate::hosts::{self, Network};
use crate::support::*;

/// Where processes run: all here, or in turn on so many hosts.
pub struct Cluster {
    network: Option<(Network, usize)>,
    job: String,
}

impl Cluster {
    /// `None` if this build, or this user, cannot have several hosts.
    pub fn new(hosts: usize) -> Option<Self> {
        let network = match hosts {
            1 => None,
            _ => Some((cfg!(feature = "fabric").then(|| Network::new(hosts))??, hosts)),
        };
        Some(Self { network, job: name() })
    }

    /// One host, and then several if that can be.
    pub fn both(hosts: usize) -> impl Iterator<Item = Self> {
        [1, hosts].into_iter().filter_map(Self::new)
    }

    pub fn network(&self) -> Option<&Network> {
        self.network.as_ref().map(|(network, _)| network)
    }

    /// `command` on the host whose turn `index` is.
    pub fn on(&self, index: usize, command: Command) -> Command {
        match &self.network {
            Some((network, hosts)) => network.on(index % hosts, command),
            None => command,
        }
    }

    pub fn node(&self, role: &Role, part: &str, node: usize, count: usize) -> Command {
        let mut command = self.on(node, role.command(part));
        command.env("TOLLFREE_JOB", &self.job).envs(self.network().map(|_| ("TOLLFREE_ROOT", hosts::address(0))));
        command.env("TOLLFREE_NODE", node.to_string()).env("TOLLFREE_NODES", count.to_string());
        command
    }

    pub fn start(&self, role: &Role, part: &str, count: usize) -> Vec<Child> {
        (0..count).map(|node| Child::start(&mut self.node(role, part, node, count))).collect()
    }

    pub fn run(&self, role: &Role, count: usize) {
        let _dog = watchdog();
        self.start(role, "", count).into_iter().for_each(Child::finish);
    }
}

pub fn on_a_fiber(work: impl Fn() + Sync) {
    // SAFETY: the tests neither overrun a stack nor park inside a borrow of a thread-local.
    unsafe { tollfree::Group::new().run(|_| work()) }.unwrap();
}

/// A part that joins, runs `work` and leaves. Odd nodes do all that on a fiber, and even ones on a thread.
pub fn node_role(work: impl Fn(&Job, &str) + Sync) -> Role {
    role(|part| {
        let run = || {
            let job = Job::join().unwrap();
            work(&job, part);
            job.leave();
        };
        let is_odd = std::env::var("TOLLFREE_NODE").is_ok_and(|node| node.ends_with(['1', '3', '5', '7', '9']));
        if is_odd { on_a_fiber(run) } else { run() }
    })
}

/// Runs `work` so many times at once: on fibers in an odd node, and else on threads.
pub fn concurrently(job: &Job, count: usize, work: impl Fn(usize) + Sync) {
    let task = |index| {
        let work = &work;
        move || {
            work(index);
            io::Result::Ok(())
        }
    };
    if job.node().is_multiple_of(2) {
        return std::thread::scope(|scope| (0..count).for_each(|index| drop(scope.spawn(task(index)))));
    }
    let all = tollfree::scope(|scope| {
        (0..count).for_each(|index| drop(scope.spawn(task(index))));
        Ok(())
    });
    all.unwrap();
}

/// Runs `work` on `count` nodes of one host, and again on two hosts.
pub fn everywhere(count: usize, work: impl Fn(&Job) + Sync) {
    let role = node_role(|job, _| work(job));
    Cluster::both(2).for_each(|cluster| cluster.run(&role, count));
}

#[track_caller]
pub fn blames<T: Debug>(result: io::Result<T>, node: usize, kind: ErrorKind, words: &str) {
    assert_eq!(result.as_ref().err().and_then(failed_node), Some(node), "{result:?}");
    fails(result, kind, &format!("node {node} {words}"));
}

/// Ends this process as a crash would, but with the status that a test expects.
pub fn die() -> ! {
    // SAFETY: a plain system call.
    unsafe { libc::_exit(0) }
}

/// Makes system calls fail with `EPERM` in all threads, as a container's filter does.
pub fn forbid(calls: &[libc::c_long]) {
    let step = |code: u32, jt: usize, k: u32| libc::sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    let test =
        |(index, &call): (usize, &libc::c_long)| step(libc::BPF_JMP | libc::BPF_JEQ, calls.len() - index, call as u32);
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    filter.extend(calls.iter().enumerate().map(test));
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32].map(|k| step(libc::BPF_RET, 0, k)),
    );
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC, &program),
            0
        );
    }
}
