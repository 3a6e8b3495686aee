//! Echo servers.
#![expect(unsafe_code, reason = "epoll must be called through libc, where tollfree can see it")]

use std::io::{self, Read, Write};
use std::{fs::File, os::fd::AsRawFd};

use anyhow::Result;

use super::Endpoint;

pub const BANNER: &str = "listening";
pub const MESSAGE: usize = 64;

pub fn blocking(endpoint: &Endpoint) -> Result<()> {
    let listener = endpoint.listen()?;
    println!("{BANNER}");
    let connection = listener.accept()?;
    while echo(&connection)? {}
    Ok(())
}

/// Serves until the first connection closes.
pub fn epoll(endpoint: &Endpoint) -> Result<()> {
    const LISTENER: u64 = u64::MAX;
    let listener = endpoint.listen()?;
    // SAFETY: takes no pointer. The descriptor lives as long as the process.
    let set = checked(unsafe { libc::epoll_create1(0) })?;
    let watch = |fd, token| {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: token };
        // SAFETY: `event` outlives the call.
        checked(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event) })
    };
    watch(listener.as_raw_fd(), LISTENER)?;
    // SAFETY: takes no pointer. std's backlog of 128 overflows when thousands connect, at a second for each retry.
    checked(unsafe { libc::listen(listener.as_raw_fd(), libc::SOMAXCONN) })?;
    println!("{BANNER}");

    let mut connections = Vec::new();
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    loop {
        // SAFETY: the length given is that of `events`.
        let ready = checked(unsafe { libc::epoll_wait(set, events.as_mut_ptr(), events.len() as i32, -1) })?;
        for token in events[..ready as usize].iter().map(|event| event.u64) {
            if token == LISTENER {
                let connection = listener.accept()?;
                watch(connection.as_raw_fd(), connections.len() as u64)?;
                connections.push(connection);
            } else if !echo(&connections[token as usize])? {
                return Ok(());
            }
        }
    }
}

/// Returns false at the end of the stream.
fn echo(mut connection: &File) -> io::Result<bool> {
    let mut message = [0; MESSAGE];
    let length = connection.read(&mut message)?;
    connection.write_all(&message[..length])?;
    Ok(length > 0)
}

fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}
