//! A queue of direct transfers, whose results are taken in the order of submission.
//!
//! Each is one blocking call made by a helper: a fiber if the caller is one, and otherwise a thread. So they take the
//! route of any other file call. A helper owns its block, so nobody has to wait for it, and no cancellation reaches it.
//!
//! Reads overlap. A write starts only when the one before it has written all of its block, so the file's length never
//! runs ahead of its bytes, and a failure leaves no gap.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::{fs, io, mem, process, thread};

use crate::record_locks;
use rustix::fs::{OFlags, fcntl_getfl};

use super::block::{BLOCK, Block};
use super::bulk_file::BulkFile;
use crate::fs::file::File;
use tollfree_fiber::sync::{Receiver, Sender, channel};

/// Fewer bytes than this do not repay the set-up of direct I/O.
pub const LEAST_DIRECT: u64 = 4 << 20;
/// The most transfers in flight.
const DEPTH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A transfer that is over.
pub struct Finished {
    pub block: Block,
    pub offset: u64,
    /// How many bytes moved, or `None` if it failed.
    pub count: Option<usize>,
}

struct Request {
    file: Arc<BulkFile>,
    direction: Direction,
    /// A write gets a value from here if the one before it has succeeded, and sends one to `next` if it does itself.
    after: Option<Receiver<()>>,
    next: Option<Sender<()>>,
    block: Block,
    offset: u64,
    done: Sender<Finished>,
}

impl Request {
    fn run(self) {
        let Self { file, direction, after, next, mut block, offset, done } = self;
        let count = match direction {
            Direction::Read => file.read_at(&mut block, offset).ok(),
            Direction::Write => {
                after.map_or(Ok(()), |after| after.recv()).and_then(|()| file.write_at(&block, offset)).ok()
            }
        };
        if count == Some(BLOCK)
            && let Some(next) = next
        {
            let _ = next.try_send(());
        }
        // The last close must be the stream's own, and not come at some time after it.
        drop(file);
        // The stream may have been dropped.
        let _ = done.try_send(Finished { block, offset, count });
    }
}

pub struct DirectQueue {
    file: Arc<BulkFile>,
    direction: Direction,
    /// Says how the last write that was submitted has gone.
    last_write: Option<Receiver<()>>,
    results: VecDeque<Receiver<Finished>>,
    /// Requests wait here, so that one whose helper cannot start is not lost with it.
    requests: (Sender<Request>, Receiver<Request>),
    threads: usize,
    spare: Vec<Block>,
    process: u32,
}

impl DirectQueue {
    /// Opens `file` a second time, for direct transfers. `None` if that is refused.
    pub fn open(file: &File, direction: Direction) -> Option<Self> {
        // The second descriptor could not be closed while the process has its lock.
        if record_locks::is_held(file.fd()) {
            return None;
        }
        let flags = fcntl_getfl(file.fd()).ok()?;
        let kept = OFlags::DIRECT | (flags & (OFlags::SYNC | OFlags::NOATIME));
        let mut options = fs::OpenOptions::new();
        options.read(!flags.contains(OFlags::WRONLY)).write(flags.intersects(OFlags::WRONLY | OFlags::RDWR));
        // Unlike the file's name, this path cannot have come to mean another file.
        let path = format!("/proc/thread-self/fd/{}", file.fd().as_raw_fd());
        let file = Arc::new(File::unexposed(options.custom_flags(kept.bits() as i32).open(path).ok()?).into());
        Some(Self {
            file,
            direction,
            last_write: None,
            results: VecDeque::new(),
            requests: channel(DEPTH),
            threads: 0,
            spare: Vec::new(),
            process: process::id(),
        })
    }

    /// Whether this is a forked child's copy. That has no helpers, and can only be dropped.
    pub fn is_inherited(&self) -> bool {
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

    /// Starts a transfer. The queue must not be full.
    pub fn submit(&mut self, block: Block, offset: u64) {
        let (done, result) = channel(1);
        let (next, outcome) = (self.direction == Direction::Write).then(|| channel(1)).unzip();
        let after = mem::replace(&mut self.last_write, outcome);
        let request = Request { file: self.file.clone(), direction: self.direction, after, next, block, offset, done };
        assert!(self.requests.0.try_send(request).is_ok(), "more transfers than the queue holds");
        self.results.push_back(result);
        if !self.find_helper() {
            // Every request, since the helpers that have yet to start would take the wrong ones.
            tollfree_fiber::shielded(|| std::iter::from_fn(|| self.requests.1.try_recv().ok()).for_each(Request::run));
        }
    }

    fn find_helper(&mut self) -> bool {
        let requests = self.requests.1.clone();
        if tollfree_fiber::may_switch() {
            // A fiber for one request only, since one that waited for more would keep its group from ending.
            let started =
                tollfree_fiber::spawn_internal(move || requests.try_recv().into_iter().for_each(Request::run)).is_ok();
            // The device must start now: the caller may compute for a long time before it next waits.
            tollfree_fiber::yield_now();
            crate::client::flush();
            return started;
        }
        let wanted = if self.direction == Direction::Write { 1 } else { self.results.len() };
        if self.threads < wanted {
            let helper = thread::Builder::new().name("tollfree-file".into());
            self.threads += usize::from(helper.spawn(move || requests.iter().for_each(Request::run)).is_ok());
        }
        self.threads > 0
    }

    /// Waits for the oldest transfer, if there is one. After a cancellation or a deadline it is still in flight.
    pub fn wait_oldest(&mut self) -> io::Result<Option<Finished>> {
        let finished = self.results.front().map(Receiver::recv).transpose()?;
        self.results.pop_front();
        Ok(finished)
    }
}

impl Drop for DirectQueue {
    fn drop(&mut self) {
        if self.is_inherited() {
            // A helper may have held the channels' locks at the fork.
            mem::forget((
                mem::take(&mut self.results),
                self.last_write.take(),
                mem::replace(&mut self.requests, channel(1)),
            ));
        }
    }
}
