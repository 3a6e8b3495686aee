//! What the Rust echo programs share. Their command line is described in `programs/echo.rs`.

use std::net::{Ipv4Addr, SocketAddr};
use std::{env, fs, io};

fn argument(index: usize) -> String {
    env::args().nth(index).expect("too few arguments")
}

pub fn is_server() -> bool {
    argument(1) == "server"
}

pub fn address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, argument(2).parse().expect("the address is a port")).into()
}

/// Plays the client. `exchange` sends a piece, and fills a buffer of the same length with the reply.
pub fn converse(mut exchange: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let data = fs::read(argument(3))?;
    let (mut echoes, mut start) = (vec![0; data.len()], 0);
    while start < data.len() {
        let end = data.len().min(start + 1 + start % 4099);
        exchange(&data[start..end], &mut echoes[start..end])?;
        start = end;
    }
    fs::write(argument(4), echoes)?;
    println!("done");
    io::read_to_string(io::stdin()).map(drop)
}
