//! Both ends of one TCP connection in one thread, which passes a message to and fro for ever.
//!
//! Nothing ever waits, and no second process runs, so each call of a kind takes the same path.
#![expect(unsafe_code, reason = "the calls must be libc's, where tollfree can see them")]

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{hint::black_box, io};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::echo::MESSAGE;

/// Printed once the connection has had time to be promoted, before the [`Entries`] as JSON.
pub const BANNER: &str = "exchanging ";

/// The addresses at which the probe's calls begin.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entries {
    pub write: u64,
    pub read: u64,
    pub epoll_wait: u64,
    /// The vDSO's.
    pub clock_gettime: u64,
}

/// A buffer whose alignment is the same in each run, since that can choose a path in `memcpy`.
#[repr(align(64))]
struct Message([u8; MESSAGE]);

struct End {
    socket: TcpStream,
    set: OwnedFd,
}

pub fn run() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = End::new(TcpStream::connect(listener.local_addr()?)?)?;
    let server = End::new(listener.accept()?.0)?;
    let mut number = 0_u8;
    let mut round_trip = || {
        number = number.wrapping_add(1);
        pass(&client, &server, number)?;
        pass(&server, &client, number)
    };
    let (start, mut trips) = (Instant::now(), 0);
    while trips < 10_000 || start.elapsed() < Duration::from_millis(200) {
        round_trip()?;
        trips += 1;
    }
    println!("{BANNER}{}", serde_json::to_string(&entries()?)?);
    loop {
        round_trip()?;
    }
}

impl End {
    fn new(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        // SAFETY: takes no pointer.
        let set = unsafe { libc::epoll_create1(0) };
        ensure!(set >= 0, io::Error::last_os_error());
        // SAFETY: the descriptor is new, and has no other owner.
        let set = unsafe { OwnedFd::from_raw_fd(set) };
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        // SAFETY: `event` outlives the call.
        let status = unsafe { libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, socket.as_raw_fd(), &mut event) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(Self { socket, set })
    }
}

/// One `write`, one `epoll_wait` and one `read`.
fn pass(from: &End, to: &End, number: u8) -> Result<()> {
    let sent = Message([number; MESSAGE]);
    let mut received = Message([!number; MESSAGE]);
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    // SAFETY: each length is that of its buffer.
    let results = unsafe {
        (
            libc::write(from.socket.as_raw_fd(), sent.0.as_ptr().cast(), MESSAGE),
            libc::epoll_wait(to.set.as_raw_fd(), events.as_mut_ptr(), events.len() as i32, -1),
            libc::read(to.socket.as_raw_fd(), received.0.as_mut_ptr().cast(), MESSAGE),
        )
    };
    ensure!(results == (MESSAGE as isize, 1, MESSAGE as isize), "the calls returned {results:?}");
    ensure!(black_box(received.0) == sent.0, "the message changed on its way");
    Ok(())
}

fn entries() -> Result<Entries> {
    // SAFETY: both names are C strings, and the vDSO is loaded already.
    let clock_gettime = unsafe {
        let vdso = libc::dlopen(c"linux-vdso.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        ensure!(!vdso.is_null(), "this process has no vDSO");
        libc::dlsym(vdso, c"__vdso_clock_gettime".as_ptr())
    };
    ensure!(!clock_gettime.is_null(), "the vDSO has no `clock_gettime`");
    Ok(Entries {
        write: libc::write as *const () as u64,
        read: libc::read as *const () as u64,
        epoll_wait: libc::epoll_wait as *const () as u64,
        clock_gettime: clock_gettime as u64,
    })
}
