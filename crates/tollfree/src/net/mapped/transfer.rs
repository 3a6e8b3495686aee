//! Reading and writing a stream that may be linked. `direct` is the same call through the kernel.

#![allow(unsafe_code)] // Buffers are lent to the stream as raw vectors.

use std::cell::Cell;
use std::hint::spin_loop;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tollfree_fiber as fiber;
use tollfree_mem::clock::{self, MICRO, NEVER, Nanos};
use tollfree_mem::wait::Peer;
use tollfree_observe::Counter;
use tollfree_socket::buffers::{Message, Source, Vectors};
use tollfree_socket::host::DOZE;
use tollfree_socket::{Direction, Ringer, Shortfall, Written};

use super::connection::{Connection, Held};
use crate::vigil;

/// How long a write waits for a reader to make room, before it spills to the kernel.
const PATIENCE: Nanos = 500 * MICRO;
/// How often it looks meanwhile, if it may not spin.
const LOOK_INTERVAL: Duration = Duration::from_micros(100);
const MOST_BUFFERS: usize = libc::UIO_MAXIOV as usize;

thread_local! {
    static RINGER: Cell<Ringer> = Cell::default();
}

#[inline]
pub fn read(
    connection: &Arc<Connection>,
    fd: BorrowedFd<'_>,
    buffers: &mut [IoSliceMut<'_>],
    peek: bool,
    until: Option<Instant>,
    direct: impl FnOnce(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
) -> io::Result<usize> {
    fiber::interrupted()?;
    // SAFETY: an `IoSliceMut` is laid out as an `iovec`, and the buffers are borrowed for as long as the sink is used.
    let vectors = unsafe { Vectors::new(buffers.as_mut_ptr().cast(), buffers.len().min(MOST_BUFFERS)) };
    // SAFETY: the buffers are borrowed exclusively, and it is given no room for control data.
    let mut sink = unsafe { Message::new(vectors.ok_or(Errno::INVAL)?, 0, (ptr::null_mut(), 0)) };
    let mut held = connection.lock(fd);
    while held.stream().is_linked() {
        let mut stream = held.stream();
        stream.note_wait();
        let watch = stream.watch();
        match if peek { stream.peek(&mut sink) } else { stream.read(&mut sink, 0) } {
            Err(Errno::AGAIN) => {}
            outcome => return Ok(finish(held, outcome)?),
        }
        let Some(watch) = watch.filter(|_| stream.is_linked()) else { break };
        let left = until.map(|until| until.saturating_duration_since(Instant::now()).as_nanos());
        if left == Some(0) {
            if stream.check_on_peer(clock::now()) && stream.is_leaving() {
                continue;
            }
            return Err(Errno::AGAIN.into());
        }
        let deadline = left.map_or(NEVER, |left| clock::now().saturating_add(left.try_into().unwrap_or(NEVER)));
        let (wake, mut ringer) = (stream.begin_sleep(), RINGER.take());
        let mut vigil = stream.vigil(watch, wake, deadline, std::mem::take(&mut ringer.just_rang));
        RINGER.set(ringer);
        held.guests += 1;
        drop(held);
        let outcome = match &mut vigil {
            Some(vigil) => vigil::keep(vigil).map_err(io::Error::from),
            None => fiber::sleep(Duration::from_nanos(DOZE)),
        };
        held = connection.lock(fd);
        held.guests -= 1;
        let mut stream = held.stream();
        stream.end_sleep(wake, vigil.map_or(0, |vigil| vigil.events[1]));
        stream.count(Counter::Spin, vigil::take_time_spent() as usize);
        outcome?;
        match &vigil {
            Some(vigil) if vigil.ended != 0 => stream.end_vigil(vigil),
            _ => _ = stream.check_on_peer(clock::now()),
        }
    }
    through_kernel(connection, fd, held, Direction::In, !peek, || direct(buffers))
}

#[inline]
pub fn write(
    connection: &Arc<Connection>,
    fd: BorrowedFd<'_>,
    buffers: &[IoSlice<'_>],
    direct: impl FnOnce() -> io::Result<usize>,
) -> io::Result<usize> {
    fiber::interrupted()?;
    // SAFETY: an `IoSlice` is laid out as an `iovec`, and the buffers are borrowed for as long as the source is used.
    let source =
        unsafe { Vectors::new(buffers.as_ptr().cast(), buffers.len().min(MOST_BUFFERS)) }.ok_or(Errno::INVAL)?;
    let mut held = connection.lock(fd);
    while held.stream().is_linked() {
        if source.size() == 0 {
            held.stream().before_kernel_write()?;
            break;
        }
        let (mut ringer, mut done) = (RINGER.take(), 0);
        let written = match held.stream().write_quickly(&source, &mut ringer) {
            true => Ok(Written::All).inspect(|_| done = source.size()),
            false => held.stream().write(&source, &mut done, &mut ringer),
        };
        RINGER.set(ringer);
        if done > 0 {
            return Ok(finish(held, Ok(done))?);
        }
        let Written::Full(shortfall) = written? else { break };
        let mut rewarded = held.stream().has_patience();
        if rewarded {
            held.guests += 1;
            drop(held);
            rewarded = wait_for_room(shortfall);
            held = connection.lock(fd);
            held.guests -= 1;
            held.stream().end_waiting_for_room(rewarded);
        }
        if !rewarded {
            held.stream().count(Counter::Spills, 1);
            break;
        }
    }
    through_kernel(connection, fd, held, Direction::Out, true, direct)
}

/// Returns whether the reader made the room in time.
#[cold]
fn wait_for_room(shortfall: Shortfall) -> bool {
    let (end, mut has_yielded) = (clock::now() + PATIENCE, false);
    while !shortfall.is_made_up() {
        if clock::now() >= end {
            return false;
        }
        let peer = shortfall.peer(false);
        // The reader may be a sibling, or have a sibling to wake it.
        let has_siblings = fiber::on_fiber() && tollfree_runtime::others_ready();
        match (tollfree_runtime::may_spin(peer), peer) {
            (true, _) if has_siblings => fiber::yield_now(),
            (true, Peer::Running) => spin_loop(),
            (true, _) => rustix::thread::sched_yield(),
            (false, _) if has_siblings && !std::mem::replace(&mut has_yielded, true) => fiber::yield_now(),
            (false, _) if fiber::sleep(LOOK_INTERVAL).is_err() => return false,
            (false, _) => {}
        }
    }
    true
}

#[inline]
fn finish(held: Held<'_>, outcome: Result<usize, Errno>) -> Result<usize, Errno> {
    drop(held);
    fiber::cooperate();
    outcome
}

#[inline]
fn through_kernel(
    connection: &Arc<Connection>,
    fd: BorrowedFd<'_>,
    mut held: Held<'_>,
    direction: Direction,
    moves: bool,
    direct: impl FnOnce() -> io::Result<usize>,
) -> io::Result<usize> {
    held.stream().enter_kernel(direction);
    drop(held);
    let outcome = direct();
    let moved = match &outcome {
        Ok(count) => Ok(if moves { *count } else { 0 }),
        Err(error) => Err(Errno::from_io_error(error).unwrap_or(Errno::IO)),
    };
    connection.lock(fd).stream().return_from_kernel(direction, moved);
    outcome
}
