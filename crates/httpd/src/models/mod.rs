//! The four thread models. Each accepts connections and gives them turns, and knows nothing of HTTP.

pub mod cluster;
pub mod event_loop;
pub mod pool;
pub mod thread;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use crate::files::Site;
use crate::warden::Warden;

/// How long accepting rests when the server is short of something. Clients wait in the listener's queue meanwhile.
const BACK_OFF: Duration = Duration::from_millis(10);

/// What all connections of a server use.
pub struct Shared {
    pub site: Site,
    pub warden: Arc<Warden>,
}

/// Repeats `admit`, which accepts one connection with a blocking call, until the server stops.
fn keep_accepting(warden: &Warden, mut admit: impl FnMut() -> io::Result<()>) {
    while !warden.is_stopping() {
        if warden.is_full() || admit().is_err_and(|error| !concerns_one_client(&error)) {
            // It fails only for a fiber that is cancelled or has a deadline.
            let _ = tollfree::sleep(BACK_OFF);
        }
    }
}

/// Whether the next `accept` may well succeed at once. Running out of descriptors, memory or threads takes time to pass.
fn concerns_one_client(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::CONNABORTED | Errno::PROTO | Errno::INTR))
}
