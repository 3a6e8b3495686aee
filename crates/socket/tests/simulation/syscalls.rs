//! The core's system calls, decoded for the model kernel. There is a switch point before and after each.

#![allow(unsafe_code)] // It follows the pointers in a system call's arguments.

use std::slice;

use libc::{IPPROTO_TCP, MSG_DONTWAIT, MSG_PEEK, SOL_SOCKET, pollfd};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{self, MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::events::{self, ALWAYS};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result};

use crate::coverage::Seen;
use crate::process::Process;

/// How often the coarse clock moves.
const TICK: Nanos = 4 * MILLI;

// SAFETY: each call touches only the memory that Linux would, and returns no count beyond its buffer.
unsafe impl Kernel for Process {
    unsafe fn syscall<const N: usize>(&self, number: i64, arguments: [usize; N]) -> Result<usize> {
        self.world.scheduler.switch();
        // SAFETY: the caller answers for the arguments.
        let result = unsafe { self.decode(number, std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0))) };
        self.world.scheduler.switch();
        result
    }

    fn now(&self) -> Nanos {
        self.world.scheduler.switch();
        self.world.scheduler.now()
    }

    fn coarse_now(&self) -> Nanos {
        self.now() / TICK * TICK
    }

    fn recent_now(&self, _: &clock::Recent) -> Nanos {
        self.now() / (16 * MICRO) * (16 * MICRO)
    }

    fn cpu(&self) -> u32 {
        self.world.scheduler.switch();
        self.program().cpu
    }

    fn has_small_quota(&self) -> bool {
        self.program().has_small_quota
    }
}

impl Process {
    /// # Safety
    ///
    /// The arguments must be valid for the call.
    unsafe fn decode(&self, number: i64, [first, second, third, fourth, fifth]: [usize; 5]) -> Result<usize> {
        let (scheduler, sockets, at) = (&self.world.scheduler, &self.world.sockets, || self.socket(first as RawFd));
        // SAFETY: each arm follows only the pointers that its call has, for the lengths that it was given.
        let (name, result) = unsafe {
            match number {
                libc::SYS_ppoll => {
                    let entries = slice::from_raw_parts_mut(first as *mut pollfd, second);
                    let timeout = clock::from_timespec((third as *const libc::timespec).as_ref()).unwrap();
                    scheduler.wait(scheduler.now().saturating_add(timeout), || self.fill_events(entries) > 0);
                    self.trace_events("poll", entries);
                    return Ok(self.fill_events(entries));
                }
                libc::SYS_sched_yield => return Ok(0),
                libc::SYS_sendto => {
                    assert!(fourth as i32 & MSG_DONTWAIT != 0, "a send may wait with the lock held");
                    let result = sockets.borrow_mut().send(at(), slice::from_raw_parts(second as *const u8, third));
                    self.world
                        .coverage
                        .note(if at() == self.end { Seen::Resends } else { Seen::WakeUps }, result.is_ok());
                    ("send", result)
                }
                libc::SYS_recvfrom => {
                    let buffer = slice::from_raw_parts_mut(second as *mut u8, third);
                    ("recv", sockets.borrow_mut().recv(at(), buffer, fourth as i32 & MSG_PEEK != 0))
                }
                libc::SYS_recvmsg => {
                    let (message, peek) = (&*(second as *const libc::msghdr), third as i32 & MSG_PEEK != 0);
                    assert!(message.msg_iovlen == 1 && message.msg_controllen == 0 && third as i32 & MSG_DONTWAIT != 0);
                    let buffer =
                        slice::from_raw_parts_mut((*message.msg_iov).iov_base.cast(), (*message.msg_iov).iov_len);
                    let result = sockets.borrow_mut().recv(at(), buffer, peek);
                    self.received.set(self.world.oracle.borrow_mut().take(self.end, result.unwrap_or(0), peek));
                    ("recvmsg", result)
                }
                libc::SYS_ioctl => {
                    let (name, answer) = match second as libc::Ioctl {
                        libc::FIONREAD => ("FIONREAD", sockets.borrow().all[at()].received.len()),
                        libc::TIOCOUTQ => ("TIOCOUTQ", sockets.borrow().send_queue_memory(at())),
                        Linux::SIOCATMARK => ("SIOCATMARK", 0),
                        request => unimplemented!("ioctl {request:#x}"),
                    };
                    (third as *mut i32).write(answer as i32);
                    scheduler.trace(format_args!("  {name}: {answer}"));
                    return Ok(0);
                }
                libc::SYS_getsockopt => {
                    let value = slice::from_raw_parts_mut(fourth as *mut u32, *(fifth as *const u32) as usize / 4);
                    ("getsockopt", self.get_option(at(), (second as i32, third as i32), value))
                }
                libc::SYS_setsockopt => {
                    assert_eq!((second as i32, third as i32), (SOL_SOCKET, libc::SO_LINGER));
                    sockets.borrow_mut().all[at()].resets_on_close = *(fourth as *const u32) != 0;
                    ("SO_LINGER", Ok(0))
                }
                libc::SYS_shutdown => {
                    sockets.borrow_mut().shutdown(at(), second as i32);
                    ("shutdown", Ok(0))
                }
                libc::SYS_connect => {
                    sockets.borrow_mut().disconnect(at());
                    ("disconnect", Ok(0))
                }
                libc::SYS_fstat => {
                    (*(second as *mut libc::stat)).st_ino = 1 + at() as u64;
                    return Ok(0);
                }
                libc::SYS_fcntl if second as i32 == libc::F_GETFL => {
                    return Ok(if self.program().is_nonblocking { libc::O_NONBLOCK as usize } else { 0 });
                }
                _ => unimplemented!("system call {number}"),
            }
        };
        scheduler.trace(format_args!("  {name} on socket {}: {result:?}", at()));
        result
    }

    fn get_option(&self, at: usize, option: (i32, i32), value: &mut [u32]) -> Result<usize> {
        let (mut sockets, timeout) = (self.world.sockets.borrow_mut(), self.program().timeout % NEVER);
        let is_tcp = self.world.schedule.kind == Kind::Tcp;
        match option {
            (IPPROTO_TCP, libc::TCP_INFO) if is_tcp => {
                sockets.tcp_info(at).into_iter().for_each(|(offset, field)| value[offset / 4] = field as u32);
            }
            (SOL_SOCKET, libc::SO_ERROR) => {
                value[0] = sockets.all[at].error.take().map_or(0, Errno::raw_os_error) as u32;
            }
            (SOL_SOCKET, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO) => {
                (value[0], value[2]) = ((timeout / SECOND) as u32, (timeout % SECOND / MICRO) as u32);
            }
            (SOL_SOCKET, libc::SO_TYPE) => value[0] = libc::SOCK_STREAM as u32,
            (SOL_SOCKET, libc::SO_DOMAIN) => value[0] = if is_tcp { libc::AF_INET } else { libc::AF_UNIX } as u32,
            (SOL_SOCKET, libc::SO_RCVLOWAT) => value[0] = 1,
            (SOL_SOCKET, libc::SO_PASSCRED) | (IPPROTO_TCP, libc::TCP_INQ) => value[0] = 0,
            _ => unimplemented!("option {option:?}"),
        }
        Ok(0)
    }

    /// Fills in the entries' events as they are now. Returns how many have any.
    pub fn fill_events(&self, entries: &mut [pollfd]) -> usize {
        for entry in entries.iter_mut().filter(|entry| entry.fd >= 0) {
            let events = self.world.sockets.borrow().events(self.socket(entry.fd));
            entry.revents = (events & (events::requested(entry) | ALWAYS)) as i16;
        }
        entries.iter().filter(|entry| entry.revents != 0).count()
    }

    pub fn trace_events(&self, name: &str, entries: &[pollfd]) {
        let events = |at: usize| entries.get(at).map_or(0, events::returned);
        self.world.scheduler.trace(format_args!("  {name}: {:#x} {:#x}", events(0), events(1)));
    }
}
