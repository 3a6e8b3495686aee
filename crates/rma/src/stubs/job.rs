//! What takes the place of `job` without the feature `fabric`.

use std::io::Result;
use std::net::SocketAddr;

use crate::network::missing;

pub fn join() -> Result<(usize, Vec<SocketAddr>)> {
    Err(missing("joining a job"))
}
