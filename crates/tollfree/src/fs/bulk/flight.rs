//! Direct transfers that are under way, and come back in the order in which they left.
//!
//! Each is one blocking call made by a helper: a fiber if the caller is one, and otherwise a thread. So they take the
//! route of any other file call. A helper owns its block, so nobody has to wait for it, and no cancellation reaches it.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::{fs, io, mem, process, thread};

use rustix::fs::{OFlags, fcntl_getfl};

use super::block::Block;
use crate::fs::File;
use crate::sync::{Receiver, Sender, channel};

/// The most transfers in flight.
const DEPTH: usize = 4;

pub type Call = fn(&File, &mut [u8], u64) -> io::Result<usize>;

/// A transfer that is over.
pub struct Landed {
    pub block: Block,
    pub offset: u64,
    /// How many bytes moved, or `None` if it failed.
    pub count: Option<usize>,
}

struct Job {
    file: Arc<File>,
    call: Call,
    block: Block,
    offset: u64,
    done: Sender<Landed>,
}

impl Job {
    fn run(self) {
        let Self { file, call, mut block, offset, done } = self;
        let count = call(&file, &mut block, offset).ok();
        // The last close must be the stream's own, and not come at some time after it.
        drop(file);
        // The stream may have been dropped.
        let _ = done.try_send(Landed { block, offset, count });
    }
}

pub struct Flight {
    file: Arc<File>,
    call: Call,
    results: VecDeque<Receiver<Landed>>,
    /// Jobs wait here, so that one whose helper cannot start is not lost with it.
    jobs: (Sender<Job>, Receiver<Job>),
    threads: usize,
    spare: Vec<Block>,
    process: u32,
}

impl Flight {
    /// Opens `file` a second time, for direct transfers by `call`. `None` if that is refused.
    pub fn open(file: &File, call: Call) -> Option<Self> {
        let flags = fcntl_getfl(file).ok()?;
        let kept = OFlags::DIRECT | (flags & (OFlags::SYNC | OFlags::NOATIME));
        let mut options = fs::OpenOptions::new();
        options.read(!flags.contains(OFlags::WRONLY)).write(flags.intersects(OFlags::WRONLY | OFlags::RDWR));
        // Unlike its name, this cannot have come to mean another file.
        let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        let file = Arc::new(options.custom_flags(kept.bits() as i32).open(path).ok()?.into());
        let (results, threads, spare) = Default::default();
        Some(Self { file, call, results, jobs: channel(DEPTH), threads, spare, process: process::id() })
    }

    /// Whether this is a forked child's copy. That has no helpers, and can only be dropped.
    pub fn is_orphaned(&self) -> bool {
        self.process != process::id()
    }

    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.results.len() == DEPTH
    }

    /// A block whose bytes mean nothing.
    pub fn block(&mut self) -> Block {
        self.spare.pop().unwrap_or_else(Block::new)
    }

    pub fn give_back(&mut self, block: Block) {
        self.spare.push(block);
    }

    pub fn free_spare_blocks(&mut self) {
        self.spare.clear();
    }

    /// Starts a transfer. The flight must not be full.
    pub fn launch(&mut self, block: Block, offset: u64) {
        let (done, result) = channel(1);
        let job = Job { file: self.file.clone(), call: self.call, block, offset, done };
        assert!(self.jobs.0.try_send(job).is_ok(), "more transfers than the flight holds");
        self.results.push_back(result);
        if !self.find_helper() {
            self.jobs.1.try_recv().into_iter().for_each(Job::run);
        }
    }

    fn find_helper(&mut self) -> bool {
        let jobs = self.jobs.1.clone();
        if tollfree_fiber::may_switch() {
            // A fiber for one job only, since one that waited for more would keep its group from ending.
            let started = crate::spawn(move || jobs.try_recv().into_iter().for_each(Job::run)).is_ok();
            // The device must start now: the caller may compute for a long time before it next waits.
            crate::yield_now();
            tollfree_calls::flush();
            return started;
        }
        if self.threads < self.results.len() {
            let helper = thread::Builder::new().name("tollfree-file".into());
            self.threads += usize::from(helper.spawn(move || jobs.iter().for_each(Job::run)).is_ok());
        }
        self.threads > 0
    }

    /// Waits for the oldest transfer, if there is one. After a cancellation or a deadline it is still in flight.
    pub fn land(&mut self) -> io::Result<Option<Landed>> {
        let landed = self.results.front().map(Receiver::recv).transpose()?;
        self.results.pop_front();
        Ok(landed)
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if self.is_orphaned() {
            // A helper may have held their locks at the fork.
            mem::forget((mem::take(&mut self.results), mem::replace(&mut self.jobs, channel(1))));
        }
    }
}
