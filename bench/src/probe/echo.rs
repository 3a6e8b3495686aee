//! Echo servers.
#![expect(unsafe_code, reason = "epoll must be called through libc, where tollfree can see it")]

use std::io::{self, Read, Write};
use std::{fs::File, os::fd::AsRawFd, thread};

use anyhow::Result;

use super::Endpoint;

pub const BANNER: &str = "listening";
pub const MESSAGE: usize = 64;
/// A message that starts with this makes the epoll server stop reading, for good.
pub const HALT: u8 = b'q';
const LONGEST: usize = 64 << 10;

pub fn single(endpoint: &Endpoint, polls: bool) -> Result<()> {
    let listener = endpoint.listen()?;
    println!("{BANNER}");
    let connection = listener.accept()?;
    if polls {
        set_nonblocking(&connection)?;
    }
    Ok(echo_to_end(&connection)?)
}

pub fn threaded(endpoint: &Endpoint) -> Result<()> {
    let listener = endpoint.listen()?;
    println!("{BANNER}");
    loop {
        let connection = listener.accept()?;
        thread::spawn(move || echo_to_end(&connection));
    }
}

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
    println!("{BANNER}");

    let (mut connections, mut room) = (Vec::new(), vec![0; LONGEST]);
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    loop {
        // SAFETY: the length given is that of `events`.
        let ready = checked(unsafe { libc::epoll_wait(set, events.as_mut_ptr(), events.len() as i32, -1) })?;
        for token in events[..ready as usize].iter().map(|event| event.u64) {
            if token == LISTENER {
                let connection = listener.accept()?;
                let fd = connection.as_raw_fd() as usize;
                watch(connection.as_raw_fd(), fd as u64)?;
                connections.resize_with(connections.len().max(fd + 1), || None);
                connections[fd] = Some(connection);
            } else if let Some(connection) = &connections[token as usize] {
                // A client that ends with a reply unread resets its connection.
                match echo(connection, &mut room).unwrap_or(0) {
                    0 => connections[token as usize] = None,
                    _ if room[0] == HALT => thread::park(),
                    _ => {}
                }
            }
        }
    }
}

fn echo_to_end(connection: &File) -> io::Result<()> {
    while echo(connection, &mut [0; MESSAGE])? > 0 {}
    Ok(())
}

/// Returns how many bytes it passed back, which is none at the end of the stream.
fn echo(mut connection: &File, room: &mut [u8]) -> io::Result<usize> {
    let length = read_or_retry(connection, room)?;
    connection.write_all(&room[..length])?;
    Ok(length)
}

/// On a non-blocking socket, this is busy-polling.
pub fn read_or_retry(mut connection: &File, room: &mut [u8]) -> io::Result<usize> {
    loop {
        match connection.read(room) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

pub fn set_nonblocking(connection: &File) -> io::Result<()> {
    // SAFETY: takes no pointer.
    checked(unsafe { libc::fcntl(connection.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) }).map(drop)
}

pub fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}
