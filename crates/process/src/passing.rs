//! Sockets that cross in a message, by `SCM_RIGHTS`. [`carrier`] has the design.

use core::mem::ManuallyDrop;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use libc::msghdr;
use rustix::fs::MemfdFlags;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::{Resource, getrlimit};
use tollfree_observe::Reason;
use tollfree_shm::array::Array;
use tollfree_shm::mapping::Mapping;
use tollfree_socket::export::LONGEST_RECORD;
use tollfree_socket::marks::{Marks, Token};
use tollfree_socket::{Guard, Role, carrier, relay};
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::unix::{rights, rights_in_place};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, probe};

use crate::descriptors::{self, Opened};
use crate::frontend::Frontend;
use crate::socket::slot::{Locked, Socket};
use crate::view::{self, with_socket};
use crate::{handover, internal_fds, platform, table, thread};

/// The kernel refuses more control data than this, unless an administrator allows it.
const LONGEST_CONTROL: usize = 1 << 20;

/// A socket that has a token for the receiver.
struct Passed {
    fd: RawFd,
    token: Token,
    parcel: Option<Owned>,
}

/// What a message needs until it has been sent.
#[derive(Default)]
struct Sending {
    passed: Array<Passed>,
    /// A copy of its control data, with parcels in place of sockets.
    control: Option<Mapping>,
}

/// The descriptors that a message passes. The kernel refuses one that cannot be read, so that passes none.
///
/// # Safety
///
/// The program must lend the message, for as long as the result is used.
unsafe fn passed_by<'a>(message: *const msghdr) -> impl Iterator<Item = RawFd> + 'a {
    // SAFETY: the caller answers for it.
    let message: Option<&'a msghdr> =
        (table::has_been_used() && probe::is_readable(message, 1)).then(|| unsafe { &*message });
    let is_readable = |message: &&msghdr| probe::is_readable(message.msg_control.cast::<u8>(), message.msg_controllen);
    // SAFETY: as above.
    message.filter(is_readable).into_iter().flat_map(|message| unsafe { rights(message) })
}

/// Gives the sockets among a message's descriptors over to the kernel.
///
/// # Safety
///
/// The program must lend the message.
pub unsafe fn hand_over_all(message: *const msghdr) -> Result<()> {
    // SAFETY: the caller answers for it.
    unsafe { passed_by(message) }.try_for_each(|fd| handover::one(fd, Reason::Escaped))
}

/// Sends a message that may pass descriptors.
///
/// # Safety
///
/// As for [`hand_over_all`].
pub unsafe fn send<F: Frontend>(
    carrier: RawFd,
    message: &msghdr,
    send: impl FnOnce(&msghdr) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller answers for it.
    let numbers = || unsafe { passed_by(message) }.filter(|&fd| view::contains(fd));
    if message.msg_controllen == 0 || numbers().next().is_none() {
        return send(message);
    }
    let is_plain =
        thread::current().may_use_table() && message.msg_namelen == 0 && message.msg_controllen <= LONGEST_CONTROL;
    let Some(receiver) = is_plain.then(|| far_end(carrier)).flatten() else {
        // SAFETY: the caller answers for it.
        return unsafe { hand_over_all(message) }.and_then(|()| send(message));
    };
    // If the call is abandoned, nobody knows whether it has sent anything, and the tokens stay.
    let finish = |sending: &mut ManuallyDrop<Sending>| {
        thread::critical(|| {
            let Sending { mut passed, .. } = core::mem::take(&mut **sending);
            while passed.pop().is_some() {}
        });
    };
    F::with_cleanup(&mut ManuallyDrop::new(Sending::default()), finish, |sending| {
        let mut message = *message;
        let mut prepare = || {
            let mut escaping = thread::critical(|| export_all(sending, numbers(), receiver))?;
            let outcome = handover::several(&escaping.iter().copied(), Reason::Escaped);
            escaping.truncate(0);
            // SAFETY: the caller answers for it.
            outcome.and_then(|()| unsafe { sending.put_parcels_in(&mut message) })
        };
        let result = prepare().and_then(|()| send(&message));
        if result.is_err() {
            sending.passed.iter().for_each(|passed| _ = Marks(&Linux, passed.fd).set_token(passed.token, false));
        }
        finish(sending);
        result
    })
}

/// The inode of a carrier's far end, which never changes.
fn far_end(carrier: RawFd) -> Option<u32> {
    // Relaxed: each word stands alone, with both inodes in it.
    static KNOWN: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];
    let (inode, place) = (Linux.inode(carrier) as u32, &KNOWN[carrier as usize % KNOWN.len()]);
    let known = place.load(Relaxed);
    if known >> 32 == inode.into() && inode != 0 {
        return Some(known as u32);
    }
    carrier::far_end(inode).inspect(|&far| place.store(u64::from(inode) << 32 | u64::from(far), Relaxed))
}

/// Returns the numbers that must be handed over to the kernel instead.
fn export_all(sending: &mut Sending, numbers: impl Iterator<Item = RawFd>, receiver: u32) -> Result<Array<RawFd>> {
    let (mut escaping, mut unread, mut is_launched) = (Array::new(), Array::new(), None);
    for fd in numbers {
        crate::unread::settle(&[fd].into_iter());
        if is_launched.is_none() && with_socket(fd, |locked| locked.connection().has_rings()) == Some(true) {
            is_launched = Some(carrier::is_launched(receiver) && !is_undecided(receiver));
        }
        sending.passed.reserve(sending.passed.len() + 1)?;
        let export = |locked: &mut Locked| {
            locked.catch_up()?;
            let token = Token::for_receiver(receiver, locked.parts().1.role() == Role::Server);
            locked.connection().export(token)?;
            locked.connection().withdraw_launched();
            let needs_record = locked.connection().needs_record();
            let may_pack = needs_record && is_launched == Some(true);
            let parcel = may_pack.then(|| internal_fds::with_room(|| pack(fd, locked)).ok()).flatten();
            let is_unread = needs_record && parcel.is_none();
            sending.passed.push(Passed { fd, token, parcel }).map(|()| is_unread)
        };
        match with_socket(fd, export) {
            Some(Ok(false)) => {}
            Some(Ok(true)) => unread.push(fd)?,
            _ => escaping.push(fd)?,
        }
    }
    // Whoever the receiver is, it needs nothing more once the bytes are in the kernel.
    crate::unread::resend(&unread.iter().copied());
    for &fd in unread.iter().filter(|&&fd| with_socket(fd, |locked| locked.connection().needs_record()) == Some(true)) {
        sending.passed.iter().filter(|it| it.fd == fd).for_each(|it| _ = Marks(&Linux, fd).set_token(it.token, false));
        escaping.push(fd)?;
    }
    Ok(escaping)
}

/// Whether this process alone has a carrier's far end, so that it may yet give that to any kind of program.
fn is_undecided(receiver: u32) -> bool {
    let is_own = |mut locked: Locked| !locked.holder().is_shared() && !locked.connection().has_rings();
    view::numbers().any(|fd| Socket::lock_number(fd).is_some_and(is_own) && Linux.inode(fd) as u32 == receiver)
}

fn pack(fd: RawFd, locked: &mut Locked) -> Result<Owned> {
    // Growing a file past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < LONGEST_RECORD as u64) {
        return Err(Errno::FBIG);
    }
    let record = Owned::from(rustix::fs::memfd_create(c"tollfree-record", MemfdFlags::CLOEXEC)?);
    locked.connection().write_record(record.raw(), 0)?;
    carrier::pack(fd, &record)
}

impl Sending {
    /// # Safety
    ///
    /// The message's control data must be readable.
    unsafe fn put_parcels_in(&mut self, message: &mut msghdr) -> Result<()> {
        if self.passed.iter().all(|passed| passed.parcel.is_none()) {
            return Ok(());
        }
        let copy = self.control.insert(Mapping::private(message.msg_controllen)?).as_ptr();
        // SAFETY: the caller answers for the original, and the copy is as long and this call's own.
        unsafe {
            copy.copy_from_nonoverlapping(message.msg_control.cast(), message.msg_controllen);
            message.msg_control = copy.cast();
            for place in rights_in_place(message) {
                let passed = self.passed.iter().find(|passed| passed.fd == place.read_unaligned());
                passed.and_then(|passed| passed.parcel.as_ref()).inspect(|parcel| place.write_unaligned(parcel.raw()));
            }
        }
        Ok(())
    }
}

/// Takes in the descriptors that a message has brought.
///
/// # Safety
///
/// The kernel must just have filled the message in.
pub unsafe fn received(carrier: RawFd, message: &msghdr, flags: i32) {
    // SAFETY: the caller answers for the message, and the program has not seen its descriptors.
    unsafe {
        for fd in rights(message) {
            descriptors::opened(fd, Opened::Other);
            if platform::is_active() && thread::current().may_use_table() {
                import(carrier, fd, flags & libc::MSG_PEEK != 0);
            }
        }
    }
}

/// # Safety
///
/// The number must be the program's.
unsafe fn import(carrier: RawFd, fd: RawFd, is_peek: bool) {
    // SAFETY: the caller answers for it.
    let borrowed = unsafe { fd::borrow(fd) };
    let Ok(address) = net::getsockname(borrowed) else { return };
    let is_parcel = SocketAddrUnix::try_from(address).is_ok_and(|address| carrier::is_parcel(&address));
    let is_entered = thread::critical(|| {
        // SAFETY: the caller answers for the number.
        let put_in_place = |(socket, record)| unsafe { fd::replace(fd, &socket) }.map(|()| record);
        let unpack = || internal_fds::with_room(|| carrier::unpack(borrowed, is_peek)).and_then(put_in_place);
        let (record, marks) = (is_parcel.then(unpack), Marks(&Linux, fd));
        let tokens = [Role::Client, Role::Server]
            .map(|role| (role, Token::for_receiver(Linux.inode(carrier) as u32, role == Role::Server)));
        let (role, token) = tokens.into_iter().find(|&(_, token)| marks.has_token(token))?;
        // SAFETY: the caller answers for the number.
        let mut locked = unsafe { descriptors::enter_socket(fd, role) }?;
        let (socket, (holder, shared)) = (locked.socket(), locked.parts());
        holder.import(token);
        if let Some(Ok(record)) = record {
            let _ = holder.read_record(shared, socket, record.raw(), 0);
        }
        // The same token will stand for another copy.
        if is_peek {
            locked.connection().demote(Reason::Escaped);
        }
        Some(())
    });
    if is_entered.is_some() && descriptors::is_trackable(fd) {
        return;
    }
    let is_whole = if is_entered.is_some() { handover::one(fd, Reason::Escaped).is_ok() } else { !is_parcel };
    descriptors::forget(fd);
    if !is_whole {
        // SAFETY: the caller answers for the number.
        unsafe { relay::show_reset(fd) };
    }
}
