//! A thread for each connection.

use std::net::TcpListener;
use std::sync::Arc;
use std::{io, thread};

use super::{Shared, accept_on_threads};
use crate::connection::Connection;

const STACK_SIZE: usize = 256 << 10;

pub fn run(shared: &Arc<Shared>, listener: &TcpListener) -> io::Result<()> {
    thread::scope(|scope| {
        accept_on_threads(&shared.reaper, shared.acceptors, || {
            let connection = Connection::new(shared, listener.accept()?.0);
            thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(scope, || connection.serve()).map(drop)
        });
    });
    Ok(())
}
