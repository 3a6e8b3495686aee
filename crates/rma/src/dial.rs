//! Connecting to a listener or a server, on this host or another.

use std::io::Result;
use std::os::fd::AsFd;

use crate::address::{Address, Reach};
use crate::connection::Connection;
use crate::network::names;
use crate::remote::node;

pub fn dial(address: Address<'_>) -> Result<Connection> {
    match names::reach(&address)? {
        Reach::Here(socket, _) => Ok(Connection::receive(socket.as_fd(), &format!("the {address}"))?.0),
        Reach::There(node) => node::connect(node, &address),
    }
}
