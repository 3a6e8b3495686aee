//! The echo program on rustix's raw back end. It is linked to glibc, but no call on a socket goes through glibc.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{read, write};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, sockopt};

fn write_all(socket: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[write(socket, bytes)?..];
    }
    Ok(())
}

fn serve(listener: &OwnedFd) -> io::Result<()> {
    sockopt::set_socket_reuseaddr(listener, true)?;
    net::bind(listener, &echo::address())?;
    net::listen(listener, 8)?;
    let set = epoll::create(CreateFlags::CLOEXEC)?;
    let watch = |socket: &OwnedFd| epoll::add(&set, socket, EventData::new_u64(key(socket)), EventFlags::IN);
    watch(listener)?;
    let (mut connections, mut events, mut buffer) = (HashMap::new(), [MaybeUninit::uninit(); 8], [0; 1 << 16]);
    loop {
        let events = match epoll::wait(&set, &mut events, None) {
            Err(rustix::io::Errno::INTR) => continue,
            outcome => outcome?.0,
        };
        for ready in events.iter().map(|event| event.data.u64()) {
            if ready == key(listener) {
                let connection = net::accept(listener)?;
                watch(&connection)?;
                connections.insert(key(&connection), connection);
                continue;
            }
            match read(&connections[&ready], &mut buffer)? {
                0 => drop(connections.remove(&ready)),
                count => write_all(&connections[&ready], &buffer[..count])?,
            }
        }
    }
}

fn key(socket: &OwnedFd) -> u64 {
    socket.as_raw_fd() as u64
}

fn main() -> io::Result<()> {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    if echo::is_server() {
        return serve(&socket);
    }
    net::connect(&socket, &echo::address())?;
    echo::converse(|piece, reply| {
        write_all(&socket, piece)?;
        assert_eq!(net::recv(&socket, reply, RecvFlags::WAITALL)?.0, piece.len());
        Ok(())
    })
}
