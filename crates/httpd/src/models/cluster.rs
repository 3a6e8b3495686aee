//! A fiber for each connection. The code is that of the `thread` model, but its calls enter the kernel together.
#![expect(unsafe_code, reason = "`Group::run`")]

use std::io;
use std::num::NonZero;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tollfree::net::TcpListener;
use tollfree::{Group, Wait};

use super::{Shared, keep_accepting};
use crate::connection::Connection;
use crate::warden::Stage;

/// The longest wait for a batch of a fixed size to fill.
const BATCH_TIMEOUT: Duration = Duration::from_millis(4);

pub fn group(threads: usize, batch: Option<NonZero<usize>>) -> Group {
    let wait = batch.map_or_else(Wait::adaptive, |count| Wait::some(count.get(), BATCH_TIMEOUT));
    Group::new().name("serve").clients(threads).wait(wait)
}

pub fn run(shared: &Arc<Shared>, listeners: &[std::net::TcpListener], group: Group) -> io::Result<()> {
    let client = |index: usize| {
        let started = listeners[index].try_clone().and_then(|listener| start(shared, listener.into()));
        started.inspect_err(|_| shared.warden.advance(Stage::Cutting))
    };
    // SAFETY: nothing in this crate uses a thread-local, or holds one of std's locks across a call that can park.
    unsafe { group.run(client) }?.into_iter().collect()
}

fn start(shared: &Arc<Shared>, listener: TcpListener) -> io::Result<()> {
    let listener = Rc::new(listener);
    for _ in 0..shared.acceptors {
        let (shared, listener) = (shared.clone(), listener.clone());
        tollfree::spawn(move || {
            keep_accepting(&shared.warden, || {
                let connection = Connection::new(&shared, listener.accept()?.0);
                tollfree::spawn(|| connection.serve()).map(drop)
            });
        })?;
    }
    Ok(())
}
