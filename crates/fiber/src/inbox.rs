//! How other threads wake a scheduler's fibers, and give it errands.

use std::mem;
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use crate::fiber::FiberId;
use crate::lock;
use crate::parker::Parker;
use crate::{current_id, scheduler};

/// Something for a scheduler to do between turns. It must not panic or wait.
pub(crate) type RemoteTask = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Messages {
    pub woken: Vec<FiberId>,
    pub tasks: Vec<RemoteTask>,
}

/// The part of a scheduler that other threads may touch.
pub struct Inbox {
    messages: Mutex<Messages>,
    pub(crate) parker: Parker,
    wake_thread: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub(crate) fn new(wake_thread: Box<dyn Fn() + Send + Sync>) -> Self {
        Self { messages: Mutex::default(), parker: Parker::default(), wake_thread }
    }

    /// Ends the scheduler's present sleep, or prevents its next one.
    pub fn notify(&self) {
        if self.parker.notify() {
            (self.wake_thread)();
        }
    }

    pub(crate) fn post(&self, task: RemoteTask) {
        lock(&self.messages).tasks.push(task);
        self.notify();
    }

    pub(crate) fn take_messages(&self) -> Messages {
        mem::take(&mut lock(&self.messages))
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
                    lock(&inbox.messages).woken.push(id);
                    inbox.notify();
                }
            }
        }
    }
}
