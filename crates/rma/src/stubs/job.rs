//! What takes the place of `job` without the feature `fabric`: no node has an address.

use std::io::Result;
use std::net::SocketAddr;

use crate::address::NOWHERE;
use crate::network::{check_not_listening, missing};
use crate::rank::Rank;

pub fn join() -> Result<(usize, Vec<SocketAddr>)> {
    check_not_listening()?;
    if Rank::joining()?.count == 1 { Ok((0, vec![NOWHERE])) } else { Err(missing("giving several nodes addresses")) }
}

/// Where this process listens: nowhere.
pub fn own_address() -> Result<Option<SocketAddr>> {
    check_not_listening().map(|()| None)
}

/// Where node 0 listens: nowhere.
pub fn root_address() -> Result<Option<SocketAddr>> {
    own_address()
}
