//! One piece of work for a worker thread, and the list through which it returns to its client.

#![allow(unsafe_code)] // A job borrows from the stack of a parked fiber.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tollfree_fiber::{FiberId, Inbox, lock};
use tollfree_sys::fd::Owned;

/// Work that must not panic.
pub type Work<'a> = dyn FnMut() + Send + 'a;

pub enum Job {
    /// A parked fiber's.
    Work { work: *mut Work<'static>, fiber: FiberId, finished: Arc<FinishedJobs> },
    /// Descriptors to close, which nobody waits for.
    Close(Vec<Owned>),
}

// SAFETY: the work is `Send`.
unsafe impl Send for Job {}

impl Job {
    /// A job that adds `fiber` to `finished` once it has run.
    ///
    /// # Safety
    ///
    /// `work` must stay in place and unused until then, or until the job is dropped.
    pub unsafe fn new(work: &mut Work<'_>, fiber: FiberId, finished: Arc<FinishedJobs>) -> Self {
        // SAFETY: only the lifetime changes, and the caller answers for it.
        let work = unsafe { mem::transmute::<*mut Work<'_>, *mut Work<'static>>(work) };
        Self::Work { work, fiber, finished }
    }

    /// Whether this is the job of that fiber. Each client numbers its own fibers, so its list identifies the client.
    pub fn is_for(&self, wanted: FiberId, list: &Arc<FinishedJobs>) -> bool {
        matches!(self, Self::Work { fiber, finished, .. } if *fiber == wanted && Arc::ptr_eq(finished, list))
    }

    pub fn run(self) {
        let (work, fiber, finished) = match self {
            Self::Work { work, fiber, finished } => (work, fiber, finished),
            Self::Close(fds) => return drop(fds),
        };
        // SAFETY: the promise made to `new`.
        unsafe { (*work)() };
        let mut list = lock(&finished.list);
        list.fibers.push(fiber);
        finished.has_any.store(true, Ordering::Relaxed);
        if list.wanted.is_some_and(|wanted| wanted <= list.fibers.len()) {
            list.wanted = None;
            drop(list);
            finished.inbox.notify();
        }
    }
}

/// The fibers of one client whose jobs have run.
pub struct FinishedJobs {
    list: Mutex<List>,
    /// Relaxed: it is only a hint. The lock orders the list and the jobs' work, and `request_wakeup` takes the lock, so
    /// a client never sleeps on a stale hint.
    has_any: AtomicBool,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct List {
    fibers: Vec<FiberId>,
    /// The client sleeps until there are this many.
    wanted: Option<usize>,
}

impl FinishedJobs {
    /// An empty list, for the client with this inbox.
    pub fn new(inbox: Arc<Inbox>) -> Self {
        Self { list: Mutex::default(), has_any: AtomicBool::new(false), inbox }
    }

    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }

    /// Moves the fibers into `into`, whose memory the list takes in exchange.
    pub fn take(&self, into: &mut Vec<FiberId>) {
        into.clear();
        let mut list = lock(&self.list);
        mem::swap(&mut list.fibers, into);
        list.wanted = None;
        self.has_any.store(false, Ordering::Relaxed);
    }

    /// Asks for the client to be woken once the list has `want` fibers. Returns `false` if it has them already.
    pub fn request_wakeup(&self, want: usize) -> bool {
        let mut list = lock(&self.list);
        list.wanted = (list.fibers.len() < want).then_some(want);
        list.wanted.is_some()
    }
}
