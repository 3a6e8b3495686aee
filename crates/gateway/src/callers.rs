//! The sockets of the programs on this host. Each brings one request, and may then serve as a doorbell.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::{Resource, getrlimit};
use slab::Slab;
use tollfree_observe::Reason;
use tollfree_shm::sleep::SleepToken;
use tollfree_socket::doorbell::{CROWD, NO_KEY};
use tollfree_socket::gateway::request::{self, Request};
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_sys::clock::Nanos;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, unix};

/// The listener's token in the set. A caller's is its key, and those from here up are free for others.
pub const LISTENER: u64 = 1 << 32;
/// Callers leave this share of the descriptors to links and channels.
const RESERVE: u64 = 8;

/// How far a caller has come.
pub enum Stage {
    /// Its request has not come since this time.
    New(Nanos),
    /// It waits for a channel on this link, for the socket with this inode. It has last been told this reason.
    Waiting { link: usize, request: Request, inode: u32, reason: Reason },
    /// It has had one, and has this key as a doorbell.
    Served(u32),
}

pub struct Caller {
    pub socket: Owned,
    pub user: u32,
    pub stage: Stage,
    /// The circuits whose doorbell it is, or may become.
    pub circuits: HashSet<usize>,
    /// The wake-ups that it is owed.
    keys: Vec<[u8; 4]>,
}

pub struct Callers {
    set: OwnedFd,
    listener: Owned,
    folder: Folder,
    pub all: Slab<Caller>,
    /// By user and key.
    doorbells: HashMap<(u32, u32), usize>,
    by_user: HashMap<u32, usize>,
    most: usize,
    owed: Vec<usize>,
}

impl Callers {
    pub fn listen(folder: Folder) -> io::Result<Self> {
        let listener = request::listen(&folder).map_err(|error| match error {
            Errno::ADDRINUSE => {
                io::Error::other("the rendezvous folder has a gateway already, or another user's dead one")
            }
            _ => io::Error::other(format!("cannot listen in the rendezvous folder: {error}")),
        })?;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (all, doorbells, by_user, owed) = Default::default();
        let (set, most) = (epoll::create(CreateFlags::CLOEXEC)?, (limit - limit / RESERVE) as usize);
        let callers = Self { set, listener, folder, all, doorbells, by_user, most, owed };
        // By edge, a listener whose callers cannot be accepted ends no sleep.
        callers.watch(&callers.listener, LISTENER, EventFlags::IN | EventFlags::ET)?;
        Ok(callers)
    }

    /// The epoll set that the gateway sleeps in.
    pub fn set(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }

    pub fn watch(&self, fd: impl AsFd, token: u64, events: EventFlags) -> rustix::io::Result<()> {
        epoll::add(&self.set, fd, EventData::new_u64(token), events)
    }

    /// Accepts some callers. One user gets at most as many as are left for all the others.
    pub fn accept(&mut self, now: Nanos) {
        for socket in std::iter::from_fn(|| unix::accept(&self.listener).ok()).take(256).collect::<Vec<_>>() {
            let user = unix::credentials(socket.raw()).map_or(u32::MAX, |caller| caller.uid);
            let has_room = self.all.len() + self.by_user.get(&user).unwrap_or(&0) < self.most;
            if has_room && self.watch(&socket, self.all.vacant_key() as u64, EventFlags::IN).is_ok() {
                *self.by_user.entry(user).or_default() += 1;
                self.all.insert(Caller {
                    socket,
                    user,
                    stage: Stage::New(now),
                    circuits: HashSet::new(),
                    keys: Vec::new(),
                });
            } else {
                let _ = request::tell(&socket, Some(Reason::Descriptors));
                request::hang_up(socket);
            }
        }
    }

    /// Notes that a caller has had its channel, and may become a doorbell.
    pub fn serve(&mut self, key: usize, request: Request, circuit: usize) {
        let caller = &mut self.all[key];
        caller.stage = Stage::Served(request.key);
        caller.circuits.insert(circuit);
        self.doorbells.insert((caller.user, request.key), key);
    }

    /// The doorbell that has this key among those of a caller's user.
    pub fn doorbell(&self, caller: usize, key: u32) -> Option<usize> {
        self.doorbells.get(&(self.all[caller].user, key)).copied()
    }

    /// Tells a waiting caller why it waits, unless it knows.
    pub fn explain(&mut self, key: usize, why: Reason) {
        if let Caller { socket, stage: Stage::Waiting { reason, .. }, .. } = &mut self.all[key]
            && std::mem::replace(reason, why) != why
        {
            let _ = request::tell(socket, Some(why));
        }
    }

    /// Hangs up on a caller, after a last word.
    pub fn dismiss(&mut self, key: usize, reason: Option<Reason>) {
        let Caller { socket, user, stage, .. } = self.all.remove(key);
        if let Stage::Served(doorbell) = stage {
            self.doorbells.remove(&(user, doorbell));
        }
        self.by_user.entry(user).and_modify(|count| *count -= 1);
        reason.map(|reason| request::tell(&socket, Some(reason)));
        // The socket may stay open for a while, in the kernel's hands.
        let _ = epoll::delete(&self.set, &socket);
        request::hang_up(socket);
    }

    /// Reads a doorbell's wake-ups. Gives `None` if it has hung up, and else whether `on_key` was told of every circuit
    /// that needs a look.
    pub fn drain(&self, key: usize, mut on_key: impl FnMut(usize)) -> Option<bool> {
        let mut room = [[0; 4]; CROWD];
        let socket = self.all[key].socket.raw();
        // Receiving a descriptor could wait for as long as its sender likes, so a caller that sends any is hung up on.
        let size = match unix::receive_fds_with(&Linux, socket, room.as_flattened_mut(), libc::MSG_PEEK) {
            Err(Errno::AGAIN) => return Some(true),
            peeked => peeked.ok().filter(|it| it.length > 0 && it.fds[0].is_none() && !it.truncated)?.length,
        };
        Linux.recv(socket, &mut room.as_flattened_mut()[..size], 0).ok()?;
        room[..size / 4].iter().for_each(|&key| on_key(u32::from_ne_bytes(key) as usize));
        Some(size < size_of_val(&room))
    }

    /// Has the next [`wake`](Self::wake) end this sleep.
    #[inline]
    pub fn owe(&mut self, key: usize, token: SleepToken) {
        let (keys, wakeup) = (&mut self.all[key].keys, token.key());
        if keys.is_empty() {
            self.owed.push(key);
        }
        // A program that finds a crowd of them looks at all its connections.
        if keys.is_empty() || (wakeup.is_some() && keys.len() < CROWD) {
            keys.push(wakeup.unwrap_or(NO_KEY).to_ne_bytes());
        }
    }

    /// Sends each program all its wake-ups at once. That fails only if it is gone, or has a crowd of them unread.
    pub fn wake(&mut self) {
        for key in self.owed.drain(..) {
            if let Some(caller) = self.all.get_mut(key).filter(|caller| !caller.keys.is_empty()) {
                let _ = Linux.send(caller.socket.raw(), caller.keys.as_flattened());
                caller.keys.clear();
            }
        }
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        request::stop_listening(&self.folder);
    }
}
