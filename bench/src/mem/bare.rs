//! The same work with no library: no checks, no locks, and no regard for a peer that lies or dies.
#![expect(unsafe_code, reason = "shares memory with a child")]

use std::hint::black_box;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use rustix::event::epoll;
use rustix::mm::MapFlags;
use rustix::net::sockopt;

use super::{Trial, pair};

/// One direction. The last word of a message is its number, and is written last.
#[derive(Clone, Copy)]
struct Mailbox {
    start: *mut u8,
    body: usize,
}

impl Mailbox {
    fn new(size: usize) -> Result<Self> {
        anyhow::ensure!(size >= 8 && size.is_multiple_of(8), "a bare message is a whole number of words");
        Ok(Self { start: pair::map(size, MapFlags::SHARED)?, body: size - 8 })
    }

    fn number(&self) -> &AtomicU64 {
        // SAFETY: it is aligned and inside the mapping, which stays.
        unsafe { AtomicU64::from_ptr(self.start.add(self.body).cast()) }
    }

    fn put(self, message: &[u8], number: u64) {
        if self.body > 0 {
            // SAFETY: the message is that long, and the peer reads nothing but the number.
            unsafe { self.start.copy_from_nonoverlapping(message[..self.body].as_ptr(), self.body) };
        }
        // Release: pairs with `has`.
        self.number().store(number, Ordering::Release);
    }

    fn has(self, number: u64) -> bool {
        // Acquire: pairs with `put`.
        self.number().load(Ordering::Acquire) == number
    }
}

pub fn ping_pong(trial: Trial) -> Result<f64> {
    let (ping, pong) = (Mailbox::new(trial.size)?, Mailbox::new(trial.size)?);
    let near = |_| {
        let message = pair::buffer(trial.size)?;
        trial.time(|number| {
            ping.put(message, number);
            while !pong.has(number) {}
            Ok(())
        })
    };
    pair::run(trial, near, |_| {
        let message = pair::buffer(trial.size)?;
        for number in 1.. {
            while !ping.has(number) {}
            pong.put(message, number);
        }
        Ok(())
    })
}

/// The library's kernel means: a byte on a Unix socket, to a sleeper in `epoll_wait`.
struct Doorbell {
    socket: UnixStream,
    set: OwnedFd,
}

impl Doorbell {
    fn new(socket: UnixStream) -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&set, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        Ok(Self { socket, set })
    }

    fn notify(&self) -> Result<()> {
        Ok((&self.socket).write_all(&[0])?)
    }

    fn sleep_until(&self, mailbox: Mailbox, number: u64) -> Result<()> {
        epoll::wait(&self.set, &mut [MaybeUninit::uninit()], None)?;
        (&self.socket).read_exact(&mut [0])?;
        ensure!(mailbox.has(number), "the wake-up came before the message");
        Ok(())
    }
}

pub fn wake_up(trial: Trial) -> Result<f64> {
    let (ping, pong) = (Mailbox::new(trial.size)?, Mailbox::new(trial.size)?);
    let near = |socket| {
        let (doorbell, message) = (Doorbell::new(socket)?, pair::buffer(trial.size)?);
        trial.time(|number| {
            ping.put(message, number);
            doorbell.notify()?;
            doorbell.sleep_until(pong, number)
        })
    };
    pair::run(trial, near, |socket| {
        let (doorbell, message) = (Doorbell::new(socket)?, pair::buffer(trial.size)?);
        (1..).try_for_each(|number| {
            doorbell.sleep_until(ping, number)?;
            pong.put(message, number);
            doorbell.notify()
        })
    })
}

pub fn memcpy(trial: Trial) -> Result<f64> {
    crate::harness::cpu::confine(&trial.cpus[..1])?;
    let (from, to) = (pair::buffer(trial.size)?, pair::buffer(trial.size)?);
    trial.time(|_| {
        black_box(&mut *to).copy_from_slice(black_box(from));
        Ok(())
    })
}

/// Blocking calls, with as large a buffer as the system allows.
pub fn unix_socket(trial: Trial) -> Result<f64> {
    let prepare = |socket: &UnixStream| {
        sockopt::set_socket_send_buffer_size(socket, 8 << 20)?;
        pair::buffer(trial.size)
    };
    let near = |mut socket| {
        let message = prepare(&socket)?;
        trial.time(|_| Ok(socket.write_all(message).and_then(|()| socket.read_exact(message))?))
    };
    pair::run(trial, near, |mut socket| {
        let message = prepare(&socket)?;
        loop {
            socket.read_exact(message)?;
            socket.write_all(message)?;
        }
    })
}
