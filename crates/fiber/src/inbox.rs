//! How other threads wake a scheduler's fibers, and give it errands.

use std::mem;
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use crate::fiber::FiberId;
use crate::lock;
use crate::parker::Parker;
use crate::{current_id, scheduler};

/// Something for a scheduler to do between turns. It must not panic or wait.
pub(crate) type Errand = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Mail {
    pub woken: Vec<FiberId>,
    pub errands: Vec<Errand>,
}

/// The part of a scheduler that other threads may touch.
pub struct Inbox {
    mail: Mutex<Mail>,
    pub(crate) parker: Parker,
    ring: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub(crate) fn new(ring: Box<dyn Fn() + Send + Sync>) -> Self {
        Self { mail: Mutex::default(), parker: Parker::default(), ring }
    }

    /// Ends the scheduler's present sleep, or prevents its next one.
    pub fn notify(&self) {
        if self.parker.notify() {
            (self.ring)();
        }
    }

    pub(crate) fn post(&self, errand: Errand) {
        lock(&self.mail).errands.push(errand);
        self.notify();
    }

    pub(crate) fn take_mail(&self) -> Mail {
        mem::take(&mut lock(&self.mail))
    }
}

/// Ends a [`park`](crate::park), from any thread.
pub enum Waker {
    /// A fiber of the scheduler that has this inbox.
    Fiber(Arc<Inbox>, FiberId),
    /// A plain thread.
    Thread(Thread),
}

impl Waker {
    /// The waker of the calling fiber or thread.
    pub fn current() -> Self {
        let on_fiber = current_id().and_then(|id| scheduler::with(|own| Self::Fiber(own.inbox().clone(), id)));
        on_fiber.unwrap_or_else(|| Self::Thread(thread::current()))
    }

    /// Ends its present park, or does nothing.
    pub fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Fiber(inbox, id) => {
                let local = scheduler::with(|own| Arc::ptr_eq(own.inbox(), &inbox).then(|| own.wake(id)));
                if local.flatten().is_none() {
                    lock(&inbox.mail).woken.push(id);
                    inbox.notify();
                }
            }
        }
    }
}
