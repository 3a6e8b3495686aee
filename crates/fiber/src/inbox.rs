//! How other threads wake a scheduler's fibers, and send it tasks.

use std::mem;
use std::sync::Mutex;

use crate::id::FiberId;
use crate::lock;
use crate::parker::Parker;

/// Work that a scheduler does between turns for another thread. It must not panic or wait.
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

    /// Has the scheduler wake one of its fibers.
    pub(crate) fn wake(&self, id: FiberId) {
        lock(&self.messages).woken.push(id);
        self.notify();
    }

    /// Has the scheduler run a task.
    pub(crate) fn post(&self, task: RemoteTask) {
        lock(&self.messages).tasks.push(task);
        self.notify();
    }

    pub(crate) fn take_messages(&self) -> Messages {
        mem::take(&mut lock(&self.messages))
    }
}
