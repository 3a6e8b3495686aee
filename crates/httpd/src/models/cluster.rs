//! A fiber for each connection. The code is that of the `thread` model, but its calls enter the kernel together.
#![expect(unsafe_code, reason = "`Group::run`")]

use std::io;
use std::num::NonZero;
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
    let share = |listener: &std::net::TcpListener| Ok(Arc::new(listener.try_clone()?.into()));
    let listeners = listeners.iter().map(share).collect::<io::Result<Vec<_>>>()?;
    let client = |index: usize| start(shared, &listeners[index]).inspect_err(|_| shared.warden.advance(Stage::Cutting));
    // SAFETY: nothing in this crate uses a thread-local, or holds one of std's locks across a call that can park.
    unsafe { group.run(client) }?.into_iter().collect()
}

fn start(shared: &Arc<Shared>, listener: &Arc<TcpListener>) -> io::Result<()> {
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
