//! A client for a plain thread's own use, so that [`select`](crate::select!) and [`batch`](crate::batch) work there as
//! they do on a fiber. Only this library's code runs on its fibers, so the program accepts no rules for it.

#![allow(unsafe_code)] // It lets go of what a forked child does not have.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::sync::Arc;
use std::{io, panic, process, thread};

use tollfree_fiber::host::caller_id;
use tollfree_fiber::{self as fiber, has_scheduler};

use crate::client::Client;
use crate::counters::Counters;
use crate::layout::{Layout, SharedPool, may_try_uring};
use crate::pool::{CallSet, Pool};
use crate::threads::Threads;
use crate::wait::Wait;

thread_local! {
    static SPARE: Cell<Option<Box<Private>>> = const { Cell::new(None) };
}

struct Private {
    client: ManuallyDrop<Client>,
    layout: Layout,
    process: u32,
}

impl Private {
    fn new() -> io::Result<Box<Self>> {
        crate::reactor::forget_inherited();
        let workers = thread::available_parallelism().map_or(1, NonZero::get);
        let layout = Layout {
            // The program's signal handlers run on these stacks too.
            stack_size: 256 << 10,
            try_uring: may_try_uring()?,
            inline_wait: Wait::any(),
            pools: vec![(
                SharedPool::Threads(Arc::new(Threads::dormant(workers)), Pool::threads(workers)),
                Wait::any(),
            )],
            routes: CallSet::ALL.map(|set| (set == CallSet::Blocking).then_some(0)),
            accept_queues: None,
        };
        let mut client = Client::new(&layout, Counters::new().add_client())?;
        client.is_private = true;
        Ok(Box::new(Self { client: ManuallyDrop::new(client), layout, process: process::id() }))
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        // A forked child has neither the workers nor the io_uring's memory, whose addresses may be in other use.
        if self.process == process::id() {
            self.layout.close_workers();
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.client) };
        }
    }
}

/// Calls `f` on a fiber, under the caller's deadline. Its scopes start real fibers.
pub fn on_some_fiber<T>(f: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if caller_id().is_some() {
        return fiber::concurrently(f);
    }
    if has_scheduler() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "a scheduling policy cannot wait"));
    }
    let spare = SPARE.try_with(Cell::take).ok().flatten().filter(|spare| spare.process == process::id());
    let (private, deadline) = (spare.map_or_else(Private::new, Ok)?, fiber::deadline());
    let main = || match deadline {
        Some(at) => fiber::with_deadline(at, f),
        None => f(),
    };
    let outcome = private.client.run(None, |is_able| is_able, main);
    let _ = SPARE.try_with(|spare| spare.set(Some(private)));
    outcome?.expect("it was able to start").unwrap_or_else(|panic| panic::resume_unwind(panic))
}
