//! The core's system calls, decoded for the model kernel. There is a switch point before and after each.
//!
//! Lockers, channels' files and records are real, and calls on them go to the real kernel.

#![allow(unsafe_code)] // It follows the pointers in a system call's arguments.

use std::slice;

use libc::{IPPROTO_TCP, MSG_DONTWAIT, MSG_PEEK, SOL_SOCKET, pollfd};
use tollfree_socket::kind::Kind;
use tollfree_socket::marks;
use tollfree_sys::clock::{self, MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::events::{self, ALWAYS};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result};

use crate::coverage::Seen;
use crate::locks::{Lock, Owner};
use crate::process::Process;

/// How often the coarse clock moves.
const TICK: Nanos = 4 * MILLI;
/// Where the marks for exported bytes that have been read begin.
const READ_MARKS: u64 = marks::START + (3 << 40);

// SAFETY: each call touches only the memory that Linux would, and returns no count beyond its buffer.
unsafe impl Kernel for Process {
    unsafe fn syscall<const N: usize>(&self, number: i64, arguments: [usize; N]) -> Result<usize> {
        self.switch();
        let is_real = !matches!(number, libc::SYS_ppoll | libc::SYS_sched_yield | libc::SYS_madvise)
            && self.socket(arguments[0] as RawFd).is_none();
        // SAFETY: the caller answers for the arguments.
        let result = unsafe {
            match is_real {
                true => Linux.syscall(number, arguments),
                false => self.decode(number, std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0))),
            }
        };
        if is_real {
            self.world.scheduler.trace(format_args!("  real call {number}: {result:?}"));
            // Only a look into the locker receives a message, and the core maps the file unless it has done so before.
            let has_found = number == libc::SYS_recvmsg && result.is_ok();
            self.owns_mapping.update(|owns| owns || has_found);
            self.world.coverage.note(Seen::ChannelsFromLockers, has_found);
        }
        self.switch();
        result
    }

    fn now(&self) -> Nanos {
        self.switch();
        self.world.scheduler.now()
    }

    fn coarse_now(&self) -> Nanos {
        self.now() / TICK * TICK
    }

    fn recent_now(&self, _: &clock::Recent) -> Nanos {
        self.now() / (16 * MICRO) * (16 * MICRO)
    }

    fn cpu(&self) -> u32 {
        self.switch();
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
        let (scheduler, sockets, at) =
            (&self.world.scheduler, &self.world.sockets, || self.socket(first as RawFd).unwrap());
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
                    if at() == self.end && scheduler.random.one_in(2) {
                        // A slow resend gives readers the time to race it.
                        scheduler.pause(scheduler.random.below(200) as Nanos * MICRO);
                    }
                    ("send", result)
                }
                libc::SYS_recvfrom => {
                    let buffer = slice::from_raw_parts_mut(second as *mut u8, third);
                    let result = sockets.borrow_mut().recv(at(), buffer, fourth as i32 & MSG_PEEK != 0);
                    self.world.coverage.note(Seen::Discards, at() == self.end && result.is_ok_and(|count| count > 0));
                    self.world.discardings[self.end]
                        .update(|count| count + usize::from(self.world.is_discarding(self.end)));
                    ("recv", result)
                }
                libc::SYS_recvmsg => {
                    let (message, peek) = (&*(second as *const libc::msghdr), third as i32 & MSG_PEEK != 0);
                    assert!(message.msg_iovlen == 1 && message.msg_controllen == 0 && third as i32 & MSG_DONTWAIT != 0);
                    let buffer =
                        slice::from_raw_parts_mut((*message.msg_iov).iov_base.cast(), (*message.msg_iov).iov_len);
                    let result = sockets.borrow_mut().recv(at(), buffer, peek);
                    if let (Ok(count @ 1..), false) = (result, peek) {
                        self.taken.borrow_mut().push(self.world.oracle.borrow_mut().take(self.end, count));
                    }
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
                libc::SYS_madvise => {
                    (first as *mut u8).write_bytes(0, second);
                    self.world.coverage.note(Seen::Trims, true);
                    scheduler.trace(format_args!("  frees a ring's pages"));
                    return Ok(0);
                }
                libc::SYS_fstat => {
                    (*(second as *mut libc::stat)).st_ino = 1 + at() as u64;
                    return Ok(0);
                }
                libc::SYS_fcntl if second as i32 == libc::F_GETFL => {
                    return Ok(if self.first_program().is_nonblocking { libc::O_NONBLOCK as usize } else { 0 });
                }
                libc::SYS_fcntl => return self.lock_range(second as i32, &mut *(third as *mut libc::flock)),
                _ => unimplemented!("system call {number}"),
            }
        };
        scheduler.trace(format_args!("  {name} on socket {}: {result:?}", at()));
        result
    }

    fn lock_range(&self, command: i32, request: &mut libc::flock) -> Result<usize> {
        let (mut locks, kind) = (self.world.locks[self.end].borrow_mut(), i32::from(request.l_type));
        let owner = if command == libc::F_OFD_SETLK { Owner::Description } else { Owner::Process(self.pid.get()) };
        let range = request.l_start as u64..(request.l_start + request.l_len) as u64;
        assert!(range.start >= marks::START && !range.is_empty(), "a mark covers the program's own locks");
        let lock = Lock { owner, range: range.clone(), is_exclusive: kind == libc::F_WRLCK };
        let result = match command {
            libc::F_GETLK => {
                let found = locks.conflict(&lock);
                request.l_type = if found.is_some() { libc::F_RDLCK } else { libc::F_UNLCK } as i16;
                if let Some(Lock { range, .. }) = found {
                    self.world.scheduler.trace(format_args!("  finds a lock on {range:x?}"));
                    (request.l_start, request.l_len) = (range.start as i64, (range.end - range.start) as i64);
                }
                return Ok(0);
            }
            libc::F_SETLK | libc::F_OFD_SETLK if kind == libc::F_UNLCK => {
                locks.unlock(owner, &range);
                Ok(())
            }
            libc::F_SETLK | libc::F_OFD_SETLK => locks.lock(lock),
            _ => unimplemented!("fcntl {command}"),
        };
        self.world.scheduler.trace(format_args!("  lock of type {kind} by {owner:?} on {range:x?}: {result:?}"));
        // The core claims exported bytes with its only exclusive lock, and then marks them as read.
        let (mut oracle, offsets) =
            (self.world.oracle.borrow_mut(), range.start as u32 as usize..range.end as u32 as usize);
        if result.is_ok() && kind == libc::F_WRLCK {
            let marked = locks.last_end(&(READ_MARKS + offsets.start as u64..READ_MARKS + offsets.end as u64));
            let start = marked.map_or(offsets.start, |end| offsets.end.min((end - READ_MARKS) as usize));
            self.world.coverage.note(Seen::LateClaims, marked.is_some());
            oracle.claim_exported(self.end, self.id, start..offsets.end);
        } else if result.is_ok() && kind == libc::F_RDLCK && range.start - offsets.start as u64 == READ_MARKS {
            self.world.coverage.note(Seen::ExportedReads, true);
            self.taken.borrow_mut().push(oracle.confirm_exported(self.end, self.id, offsets));
        }
        result.map(|()| 0)
    }

    fn get_option(&self, at: usize, option: (i32, i32), value: &mut [u32]) -> Result<usize> {
        let (mut sockets, timeout) = (self.world.sockets.borrow_mut(), self.first_program().timeout % NEVER);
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
            (SOL_SOCKET, libc::SO_SNDBUF) => value[0] = sockets.all[at].send_buffer as u32,
            (SOL_SOCKET, libc::SO_RCVBUF) => value[0] = self.world.schedule.capacity as u32,
            (SOL_SOCKET, libc::SO_PASSCRED) | (IPPROTO_TCP, libc::TCP_INQ | libc::TCP_CORK) => value[0] = 0,
            _ => unimplemented!("option {option:?}"),
        }
        Ok(0)
    }

    /// Fills in the entries' events as they are now. Returns how many have any.
    pub fn fill_events(&self, entries: &mut [pollfd]) -> usize {
        for entry in entries.iter_mut().filter(|entry| entry.fd >= 0) {
            let events = self.world.sockets.borrow().events(self.socket(entry.fd).unwrap());
            entry.revents = (events & (events::requested(entry) | ALWAYS)) as i16;
        }
        entries.iter().filter(|entry| entry.revents != 0).count()
    }

    pub fn trace_events(&self, name: &str, entries: &[pollfd]) {
        let events = |at: usize| entries.get(at).map_or(0, events::returned);
        self.world.scheduler.trace(format_args!("  {name}: {:#x} {:#x}", events(0), events(1)));
    }
}
