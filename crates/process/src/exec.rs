//! Sockets that cross `exec`.
//!
//! A program that is known to be launched goes on with them. It finds a **manifest** at a number that depends only on the
//! limit on descriptors, reads it before `main`, and closes it. Any other program gets them [from the kernel](crate::handover).
//!
//! A manifest is a file of native 32-bit words. Its header is `tollfree`, the handshake's version, the pid and the number
//! of entries. Each item is followed by its socket's [record](tollfree_socket::export) or names, if it has any.

use rustix::fs::MemfdFlags;
use rustix::process::{Resource, getpid, getrlimit};
use tollfree_observe::Reason;
use tollfree_socket::export::LONGEST_RECORD;
use tollfree_socket::handshake::{InternalFds, VERSION};
use tollfree_socket::marks::{Marks, Token};
use tollfree_socket::{Guard, Role, relay};
use tollfree_sys::arch::syscall;
use tollfree_sys::events::NVAL;
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result};

use crate::epoll::set::Set;
use crate::socket::names::Names;
use crate::socket::slot::{Locked, Socket};
use crate::view::{self, survives, with_socket};
use crate::{descriptors, internal_fds, platform, table, thread, unread};

type Header = [[u8; 4]; 5];

fn header(items: u32) -> Header {
    let [version, pid, items] = [VERSION, getpid().as_raw_pid() as u32, items].map(u32::to_ne_bytes);
    [*b"toll", *b"free", version, pid, items]
}

/// The numbers at which a manifest may lie: far from the program's, and from the internal ones.
fn places() -> [RawFd; 4] {
    let middle = (getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(1024) / 2) as RawFd;
    [0, 1, 2, 3].map(|below| middle - below)
}

/// One number of one socket.
#[derive(Clone, Copy)]
struct Item {
    fd: RawFd,
    /// Tells the numbers of one socket from those of others. Only the first has anything more.
    inode: u32,
    is_first: bool,
    role: Role,
    locker: RawFd,
    /// A substitute has none.
    token: Option<Token>,
    /// The length of what follows.
    length: usize,
}

impl Item {
    const SIZE: usize = 4 * 8;

    fn encode(self) -> [[u8; 4]; 8] {
        let (token, is_server) = (self.token.map_or(0, Token::to_bits), self.role == Role::Server);
        let [fd, locker, length] = [self.fd as u32, self.locker as u32, self.length as u32];
        [fd, self.inode, self.is_first.into(), is_server.into(), locker, token as u32, (token >> 32) as u32, length]
            .map(u32::to_ne_bytes)
    }

    fn decode(words: [[u8; 4]; 8]) -> Self {
        let [fd, inode, is_first, is_server, locker, low, high, length] = words.map(u32::from_ne_bytes);
        let (role, token) =
            (if is_server != 0 { Role::Server } else { Role::Client }, u64::from(high) << 32 | u64::from(low));
        let (fd, locker, length) = (fd as RawFd, locker as RawFd, length as usize);
        Self { fd, inode, is_first: is_first != 0, role, locker, token: Token::from_bits(token), length }
    }
}

/// A manifest's file, and how much is in it.
pub struct Manifest {
    file: Owned,
    items: u32,
    end: usize,
}

impl Manifest {
    fn new() -> Result<Self> {
        let file = internal_fds::with_room(|| {
            let made = Owned::from(rustix::fs::memfd_create(c"tollfree-manifest", MemfdFlags::CLOEXEC)?);
            let events = Linux.poll(places().map(|fd| (fd, 0)), 0);
            let free = places().into_iter().zip(events).find(|&(fd, events)| events & NVAL != 0 && fd > 2);
            internal_fds::with_place(free.ok_or(Errno::MFILE)?.0, &made)
        })?;
        Ok(Self { file, items: 0, end: size_of::<Header>() })
    }

    /// The manifest that this process was started with, if any.
    fn find() -> Option<Self> {
        let (places, mut found) = (places(), Header::default());
        let open =
            places.into_iter().zip(Linux.poll(places.map(|fd| (fd, 0)), 0)).filter(|(_, events)| events & NVAL == 0);
        let (fd, _) = open.into_iter().find(|&(fd, _)| {
            // SAFETY: the number is open, and only a file in memory is read.
            let file = unsafe { fd::borrow(fd) };
            let is_read =
                rustix::fs::fcntl_get_seals(file).and_then(|_| rustix::io::pread(file, found.as_flattened_mut(), 0));
            is_read == Ok(size_of::<Header>()) && found[..4] == header(0)[..4]
        })?;
        // SAFETY: the last image left it for this one.
        Some(Self { file: unsafe { Owned::from_raw(fd) }, items: u32::from_ne_bytes(found[4]), end: 0 })
    }

    fn write(&self, bytes: &[u8], offset: usize) -> Result<usize> {
        rustix::io::pwrite(&self.file, bytes, offset as u64)
            .and_then(|it| if it == bytes.len() { Ok(it) } else { Err(Errno::NOSPC) })
    }

    /// Each item, with the offset of what follows it.
    fn items(&self) -> impl Iterator<Item = (Item, usize)> {
        (0..self.items).scan(size_of::<Header>(), |offset, _| {
            let mut words = [[0; 4]; 8];
            if rustix::io::pread(&self.file, words.as_flattened_mut(), *offset as u64) != Ok(Item::SIZE) {
                return None;
            }
            let (item, rest) = (Item::decode(words), *offset + Item::SIZE);
            *offset = rest + item.length;
            Some((item, rest))
        })
    }

    /// Adds one number of a socket. `tokens` are for a holder without the locker, and with it.
    fn add(&mut self, fd: RawFd, locked: &mut Locked, tokens: [Token; 2]) -> Result<()> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < (self.end + 2 * LONGEST_RECORD) as u64) {
            return Err(Errno::FBIG);
        }
        let inode = if view::has_copies(locked) { Linux.inode(fd) as u32 } else { 0 };
        let is_first = inode == 0 || self.items().all(|(item, _)| item.inode != inode);
        let (role, rest) = (locked.parts().1.role(), self.end + Item::SIZE);
        let mut item = Item { fd, inode, is_first, role, locker: -1, token: None, length: 0 };
        if let Some(names) = locked.names().filter(|_| is_first) {
            item.length = self.write(names.0.as_flattened(), rest)?;
        } else if is_first {
            item.locker = locked.holder().locker().filter(|&locker| set_inherited(locker, true).is_ok()).unwrap_or(-1);
            let token = *item.token.insert(tokens[usize::from(item.locker >= 0)]);
            let connection = &mut locked.connection();
            let record = |connection: &mut tollfree_socket::Connection<'_, Socket>| {
                if connection.needs_record() { connection.write_record(self.file.raw(), rest) } else { Ok(0) }
            };
            item.length =
                connection.export(token).and_then(|()| record(connection)).inspect_err(|_| item.withdraw())?;
        }
        self.write(item.encode().as_flattened(), self.end).inspect_err(|_| item.withdraw())?;
        (self.items, self.end) = (self.items + 1, rest + item.length);
        Ok(())
    }
}

impl Item {
    /// Takes back what was meant for an image that will not come.
    fn withdraw(self) {
        self.token.map(|token| Marks(&Linux, self.fd).set_token(token, false));
        let _ = set_inherited(self.locker, false);
    }
}

fn set_inherited(fd: RawFd, is_inherited: bool) -> Result<usize> {
    let flags = if is_inherited { 0 } else { libc::FD_CLOEXEC as usize };
    // SAFETY: the command takes no pointer.
    unsafe { syscall(libc::SYS_fcntl, [fd as usize, libc::F_SETFD as usize, flags]) }
}

/// Gives the process a new image, by `start`. `is_launched` is asked only if a socket will cross.
pub fn exec<T>(is_launched: &dyn Fn() -> bool, start: impl FnOnce() -> T) -> T {
    let manifest = before_exec(is_launched);
    let result = start();
    after_failure(manifest);
    result
}

#[inline(never)]
fn before_exec(is_launched: &dyn Fn() -> bool) -> Option<Manifest> {
    let is_tracking = table::has_been_used() && platform::is_active() && !thread::current().is_critical();
    let crossing = view::awake_numbers().filter(|&fd| is_tracking && survives(fd));
    let manifest = crossing.clone().next().map(|_| is_launched()).and_then(|is_launched| {
        view::critical(|| {
            let sets = crossing.clone().filter_map(|fd| Some((fd, table::get(fd).get::<Set>()?)));
            sets.for_each(|(fd, set)| _ = set.expose_as(fd));
            prepare(crossing, is_launched)
        })
    });
    crate::lifecycle::depart(false);
    manifest
}

#[inline(never)]
fn after_failure(manifest: Option<Manifest>) {
    manifest.inspect(|manifest| manifest.items().for_each(|(item, _)| item.withdraw()));
    thread::try_critical(|| {
        for mut locked in view::awake_numbers().filter_map(Socket::lock_number) {
            locked.rejoin();
            // It may be waiting for a socket whose mark it has taken off.
            if locked.holder().has_token() && survives(locked.holder().socket()) {
                locked.take_turn();
            }
        }
        Some(())
    });
}

fn prepare(crossing: impl Iterator<Item = RawFd> + Clone, is_launched: bool) -> Option<Manifest> {
    let (mut manifest, mut is_whole) = (None::<Manifest>, is_launched);
    let tokens = [false, true].map(|has_locker| Token::fresh(&Linux, has_locker, true));
    unread::settle(&crossing.clone().filter(|_| is_launched));
    for fd in crossing.clone().filter(|_| is_launched) {
        let outcome = with_socket(fd, |locked| {
            locked.catch_up()?;
            // A `vfork` child may just have fetched a substitute, which then crosses without its names.
            if locked.phase().is_final() && locked.names().is_none() {
                return Ok(());
            }
            match &mut manifest {
                Some(manifest) => manifest,
                none => none.insert(Manifest::new()?),
            }
            .add(fd, locked, tokens)
        });
        is_whole &= outcome.is_none_or(|outcome| outcome.is_ok());
    }
    let is_written = |manifest: &Manifest| {
        manifest.write(header(manifest.items).as_flattened(), 0).and(set_inherited(manifest.file.raw(), true)).is_ok()
    };
    if is_whole && manifest.as_ref().is_none_or(is_written) {
        return manifest;
    }
    manifest.inspect(|manifest| manifest.items().for_each(|(item, _)| item.withdraw()));
    if unread::hand_over(&crossing, Reason::Escaped).is_err() {
        // The program must start all the same, and must not take the kernel's bytes for the next ones.
        let is_lost = |&fd: &RawFd| {
            with_socket(fd, |locked| locked.lacks_substitute() || !locked.connection().finish_handover()) == Some(true)
        };
        // SAFETY: the numbers are the program's.
        crossing.filter(is_lost).for_each(|fd| unsafe { relay::show_reset(fd) });
    }
    None
}

/// Whether the last image has left sockets for this one. If so, `activate` is called before they are entered in the table.
pub fn inherit(activate: impl FnOnce()) -> bool {
    let Some(manifest) = Manifest::find() else { return false };
    activate();
    thread::critical(|| manifest.items().for_each(|(item, rest)| inherit_item(&manifest, item, rest)));
    true
}

fn inherit_item(manifest: &Manifest, item: Item, rest: usize) {
    if !item.is_first {
        let first = manifest.items().find(|(other, _)| other.inode == item.inode);
        return first.into_iter().for_each(|(first, _)| descriptors::enter_copy(first.fd, item.fd));
    }
    // SAFETY: the last image left both numbers open, and the locker is nobody else's.
    let (locker, entered) = unsafe {
        ((item.locker >= 0).then(|| Owned::from_raw(item.locker)), descriptors::enter_socket(item.fd, item.role))
    };
    let Some(mut locked) = entered else {
        if item.length > 0 && item.token.is_some() {
            // SAFETY: the number is the program's.
            unsafe { relay::show_reset(item.fd) };
        }
        return Marks(&Linux, item.fd).pin_to_kernel();
    };
    let Some(token) = item.token else {
        let mut names = Names::empty();
        let _ = rustix::io::pread(&manifest.file, names.0.as_flattened_mut(), rest as u64);
        return locked.inherit_names(names);
    };
    let (socket, (holder, shared)) = (locked.socket(), locked.parts());
    holder.import(token);
    if let Some(locker) = locker {
        holder.replace_locker(socket.keep_fd(locker));
        if holder.locker().is_none() {
            Marks(&Linux, item.fd).pin_to_kernel();
        }
    }
    if item.length > 0 {
        let _ = holder.read_record(shared, socket, manifest.file.raw(), rest);
    }
}
