//! How the two ends meet, without sending anything on the connection and without waiting.
//!
//! ```text
//!   the end that is busy first                        the end that is busy second
//!   connect to the name: refused
//!   bind, listen
//!                                                     connect; check the listener's user
//!                                                     make the channel; send its file with a hello
//!   accept; check the caller's user
//!   check the hello and the file; map it
//!   answer, in the channel, with a doorbell
//!                                                     find that doorbell
//! ```
//!
//! The name is abstract, and holds the inodes of the connection's two sockets. Anyone can take it, which is why no memory
//! changes hands before the check. The socket that results becomes the doorbell, unless the two processes have one.
//!
//! Ends that `sock_diag` cannot pair meet by a [rendezvous](crate::rendezvous) instead, and go on from the hello, with
//! zeros for the inodes.
//!
//! The hello is `tollfree` and seven native 32-bit words: the version, the sender's inode and the receiver's, the key of
//! the new doorbell, and the sender as a [`Party`]. The answer is a key and a party. Every version must keep the name and
//! the first 12 bytes. An end that meets another version hangs up.

use core::mem;
use core::sync::atomic::Ordering::Relaxed;

use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::net;
use tollfree_observe::Reason;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, unix};

use crate::budget;
pub use crate::budget::Allowance;
use crate::discovery::Discovery;
use crate::discovery::diag::{Ends, shortage};
use crate::doorbell::{Doorbell, Name, Party};
pub use crate::internal_fds::InternalFds;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::order;
use crate::rendezvous::folder::{Folder, Unusable};
use crate::rendezvous::search::{Proven, Search};
use crate::rendezvous::unix as volume;
use crate::settings::{Rendezvous, Settings};
use crate::state::Role;
use crate::stranger::{self, allow_descriptors, discard};

/// The version of all that two processes share: the handshake, the channel, the doorbell, the marks and the records.
pub const VERSION: u32 = 4;

type Hello = [[u8; 4]; 9];

/// One process's part in a handshake.
#[derive(Debug)]
pub struct Handshake(State);

#[derive(Debug, Default)]
enum State {
    #[default]
    Idle,
    Listening(Owned, Ends),
    Accepted(Owned, Ends),
    Offered(Owned, Offer),
    /// A TCP socket looks for its far end, at each of its calls.
    Searching(Search),
    /// A Unix socket listens in the folder.
    Published(volume::Listener),
    /// Its far end has called there, and waits for the token.
    Calling(Owned, Ends),
    /// This end has called in a rendezvous, which has proved the peer. The offer is next.
    Proven(Owned, Ends),
}

#[derive(Debug)]
struct Offer {
    channel: Channel,
    file: Owned,
    allowance: Allowance,
    ends: Ends,
    name: Name,
}

/// What a handshake that succeeded gives.
pub struct Established {
    /// The shared memory.
    pub channel: Channel,
    /// Which side of it this end is.
    pub side: usize,
    /// Its file, as an internal descriptor.
    pub file: Owned,
    /// Its share of `--max-memory`, if that applies.
    pub allowance: Option<Allowance>,
    /// With a user counted. Without one, the channel is of no use.
    pub doorbell: Option<&'static Doorbell>,
    /// The connection's kind.
    pub kind: Kind,
    /// Zero if the peer is outside this pid namespace.
    pub peer_pid: u32,
    /// The owner of the far socket.
    pub peer_user: u32,
}

/// Why a step did not finish the handshake.
#[derive(Clone, Copy, Debug)]
pub enum HandshakeError {
    /// The process has no time for it now, so nothing was tried.
    Paced,
    /// A later step may succeed.
    NotYet(Reason),
    /// No step will.
    Never(Reason),
}

impl From<Reason> for HandshakeError {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoAnswer | Reason::Descriptors | Reason::Memory => Self::NotYet(reason),
            _ => Self::Never(reason),
        }
    }
}

type Outcome = Result<Established, HandshakeError>;

impl Handshake {
    pub(crate) const IDLE: Self = Self(State::Idle);

    /// Whether it has not begun, or is over.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.0, State::Idle)
    }

    /// Whether it has a descriptor open.
    #[inline]
    pub fn is_open(&self) -> bool {
        match &self.0 {
            State::Idle => false,
            State::Searching(search) => search.is_open(),
            _ => true,
        }
    }

    /// Its search, which takes the place of [`step`](Self::step) for as long as there is one.
    #[inline]
    pub(crate) fn search(&mut self) -> Option<&mut Search> {
        if let State::Searching(search) = &mut self.0 { Some(search) } else { None }
    }

    /// Whether it may have a name in the folder, which would outlast the process.
    pub(crate) fn may_have_name(&self) -> bool {
        matches!(self.0, State::Searching(_) | State::Published(_))
    }

    /// Goes on from a rendezvous that has succeeded.
    pub(crate) fn adopt(&mut self, Proven { socket, has_called }: Proven, kind: Kind) {
        let ends = Ends::proven(kind, socket.raw());
        self.0 = if has_called { State::Proven(socket, ends) } else { State::Accepted(socket, ends) };
    }

    /// Whether the next step is sure to finish it.
    #[inline]
    pub(crate) fn is_answered(&self) -> bool {
        matches!(&self.0, State::Offered(_, offer) if offer.is_answered())
    }

    /// Takes whatever steps are possible now.
    pub fn step(
        &mut self,
        socket: BorrowedFd<'_>,
        role: Role,
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) -> Outcome {
        if self.is_open() {
            return self.resume(socket.as_raw_fd(), settings, fds);
        }
        let begin = || {
            let discovery = Discovery::choose(socket, role, settings)?;
            // Past `--max-memory`, the costly look-up would be in vain.
            let allowance = Allowance::take(settings.max_memory).ok_or(Reason::Memory)?;
            match discovery.identify(socket) {
                Ok(ends) if !unix::is_unmapped(ends.owner) => self.begin(ends, allowance, fds),
                Ok(ends) if ends.kind == Kind::Unix && Folder::chosen_by(settings).is_ok() => {
                    self.call_folder(ends, settings, fds);
                    Err(HandshakeError::NotYet(Reason::Credentials))
                }
                Ok(_) => Err(Reason::Credentials.into()),
                Err(Reason::NotLocal) => Err(self.begin_rendezvous(discovery, socket.as_raw_fd(), role, settings, fds)),
                Err(reason) => Err(reason.into()),
            }
        };
        budget::paced(begin).unwrap_or(Err(HandshakeError::Paced))
    }

    /// Starts to look for a far end that `sock_diag` does not show.
    fn begin_rendezvous(
        &mut self,
        discovery: Discovery,
        socket: RawFd,
        role: Role,
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) -> HandshakeError {
        let folder = Folder::chosen_by(settings).map_err(|unusable| match unusable {
            Unusable::Missing if !matches!(settings.rendezvous, Rendezvous::Named(_)) => Reason::NotLocal,
            _ => unusable.reason(),
        });
        match (discovery, folder) {
            (Discovery::Unix, Ok(folder)) if volume::is_foreign(socket) => {
                match volume::Listener::open(folder, socket, fds) {
                    Ok(listener) => self.0 = State::Published(listener),
                    // A stranger has the name.
                    Err(Errno::ADDRINUSE) => {}
                    Err(error) => return HandshakeError::NotYet(Unusable::from(error).reason()),
                }
                HandshakeError::NotYet(Reason::NotFound)
            }
            (Discovery::Unix, folder) => folder.err().unwrap_or(Reason::NotLocal).into(),
            (_, Err(reason @ (Reason::Descriptors | Reason::Memory))) => reason.into(),
            (_, Err(reason)) if !discovery.may_be_redirected(socket, role) => reason.into(),
            (_, folder) => {
                self.0 = Search::begin(socket, role, folder.is_ok()).map_or(State::Idle, State::Searching);
                HandshakeError::NotYet(self.search().map_or(Reason::NotLocal, |search| search.reason()))
            }
        }
    }

    /// Calls the far end of a Unix socket in the folder, if it listens there. It does if it is held in another network
    /// namespace.
    fn call_folder(&mut self, ends: Ends, settings: &Settings<'_>, fds: &impl InternalFds) {
        if let Some(meeting) = volume::call(ends.far, settings, fds) {
            self.abandon(settings, fds);
            self.0 = State::Calling(meeting, ends);
        }
    }

    /// Takes the steps between a rendezvous and the offer.
    fn resume_rendezvous(
        &mut self,
        socket: RawFd,
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) -> Result<(), HandshakeError> {
        if let State::Published(listener) = &self.0 {
            let outcome = listener.accept(socket, fds);
            if outcome.is_ok() || !listener.has_name(settings) {
                self.abandon(settings, fds);
            }
            let socket =
                outcome.map_err(|error| HandshakeError::NotYet(shortage(error).unwrap_or(Reason::NotFound)))?;
            self.adopt(Proven { socket, has_called: false }, Kind::Unix);
        }
        if let State::Calling(ref meeting, ends) = self.0 {
            // The user comes first, since closing a stranger's file may wait for its file system.
            if ends.admit(meeting.raw()).is_none() || !volume::has_token(meeting, ends.far).ok_or(Reason::NoAnswer)? {
                self.abandon(settings, fds);
                return Err(HandshakeError::NotYet(Reason::Credentials));
            }
            if let State::Calling(socket, _) = mem::take(&mut self.0) {
                self.adopt(Proven { socket, has_called: true }, Kind::Unix);
            }
        }
        if let State::Proven(ref socket, ends) = self.0 {
            let offer = || Offer::send(socket, ends, Allowance::take(settings.max_memory).ok_or(Reason::Memory)?, fds);
            let offer = budget::paced(offer).ok_or(HandshakeError::Paced)?;
            let offer = offer.map_err(HandshakeError::NotYet).inspect_err(|_| self.forget(fds))?;
            if let State::Proven(socket, _) = mem::take(&mut self.0) {
                self.0 = State::Offered(socket, offer);
            }
        }
        Ok(())
    }

    /// Calls the other end, or starts listening for it.
    fn begin(&mut self, ends: Ends, allowance: Allowance, fds: &impl InternalFds) -> Outcome {
        let (low, high) = (ends.near.min(ends.far), ends.near.max(ends.far));
        let name = unix::abstract_name(format_args!("tollfree/{low}/{high}")).map_err(reason_for)?;
        let doorbell = fds.keep_fd(unix::socket().map_err(reason_for)?).ok_or(Reason::Descriptors)?;
        let listen = || {
            // The hello brings the channel's file.
            allow_descriptors(&doorbell, true);
            net::bind(&doorbell, &name).and_then(|()| net::listen(&doorbell, 4))
        };
        allow_descriptors(&doorbell, false);
        let error = match net::connect(&doorbell, &name).map(|()| Offer::send(&doorbell, ends, allowance, fds)) {
            Ok(Ok(offer)) => {
                self.0 = State::Offered(doorbell, offer);
                return Err(Reason::NoAnswer.into());
            }
            Ok(Err(reason)) => HandshakeError::Never(reason),
            Err(Errno::CONNREFUSED) if listen().is_ok() => {
                self.0 = State::Listening(doorbell, ends);
                return Err(Reason::NoAnswer.into());
            }
            Err(error) => reason_for(error).into(),
        };
        fds.close_fd(doorbell);
        Err(error)
    }

    fn resume(&mut self, socket: RawFd, settings: &Settings<'_>, fds: &impl InternalFds) -> Outcome {
        self.resume_rendezvous(socket, settings, fds)?;
        if let State::Listening(ref listener, ends) = self.0 {
            let caller = unix::accept(listener).map_err(reason_for);
            if caller.is_err() && ends.kind == Kind::Unix {
                self.call_folder(ends, settings, fds);
            }
            let caller = caller?;
            if ends.admit(caller.raw()).is_none() {
                discard(caller);
                return Err(HandshakeError::NotYet(Reason::Credentials));
            }
            self.abandon(settings, fds);
            self.0 = State::Accepted(fds.keep_fd(caller).ok_or(HandshakeError::Never(Reason::Descriptors))?, ends);
        }
        match &self.0 {
            &State::Accepted(ref socket, ends) => {
                let hello = receive_hello(socket, ends).transpose().ok_or(Reason::NoAnswer)?;
                let State::Accepted(socket, _) = mem::take(&mut self.0) else { return Err(Reason::NoAnswer.into()) };
                let mut socket = Some(socket);
                let outcome = hello.and_then(|hello| answer(&mut socket, ends, hello, settings, fds));
                socket.into_iter().for_each(|socket| fds.close_fd(socket));
                outcome
            }
            // The peer closes the socket once it has answered with another doorbell, so that is asked first.
            State::Offered(socket, offer) => match (Linux.poll([(socket.raw(), 0)], 0), offer.is_answered()) {
                ([0], false) => Err(Reason::NoAnswer.into()),
                (_, false) => {
                    self.abandon(settings, fds);
                    Err(HandshakeError::NotYet(Reason::PeerLeft))
                }
                (_, true) => match mem::take(&mut self.0) {
                    State::Offered(socket, offer) => Ok(offer.finish(socket, fds)),
                    _ => Err(Reason::NoAnswer.into()),
                },
            },
            _ => Err(Reason::NoAnswer.into()),
        }
    }

    /// Closes whatever it has open.
    pub(crate) fn abandon(&mut self, settings: &Settings<'_>, fds: &impl InternalFds) {
        match &mut self.0 {
            State::Listening(listener, _) => stranger::turn_away(listener),
            State::Searching(search) => search.stop(settings, fds),
            State::Published(listener) => listener.stop(settings),
            State::Calling(..) => {
                if let State::Calling(socket, _) = mem::take(&mut self.0) {
                    stranger::discard_with(socket, |socket| fds.close_fd(socket));
                }
            }
            State::Offered(_, Offer { channel, .. }) => {
                channel.own().declare(flags::AGAIN | flags::DETACHED);
                [channel.own(), channel.peer()].into_iter().for_each(order::seal);
            }
            _ => {}
        }
        self.forget(fds);
    }

    /// Closes its descriptors, and tells nobody.
    pub(crate) fn forget(&mut self, fds: &impl InternalFds) {
        match mem::take(&mut self.0) {
            State::Idle => {}
            State::Listening(fd, _) | State::Accepted(fd, _) | State::Calling(fd, _) | State::Proven(fd, _) => {
                fds.close_fd(fd);
            }
            State::Searching(search) => search.forget(fds),
            State::Published(listener) => fds.close_fd(listener.into_fd()),
            State::Offered(fd, offer) => [fd, offer.file].into_iter().for_each(|fd| fds.close_fd(fd)),
        }
    }
}

fn reason_for(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::NoAnswer)
}

fn hello(from: u32, to: u32, key: u32, party: Party) -> Hello {
    let [version, from, to, key, group, low, high] =
        [VERSION, from, to, key, party.group, party.process as u32, (party.process >> 32) as u32].map(u32::to_ne_bytes);
    [*b"toll", *b"free", version, from, to, key, group, low, high]
}

fn party([group, low, high]: [u32; 3]) -> Party {
    Party { process: u64::from(high) << 32 | u64::from(low), group }
}

impl Offer {
    fn send(socket: &Owned, ends: Ends, allowance: Allowance, fds: &impl InternalFds) -> Result<Self, Reason> {
        let peer_pid = ends.admit(socket.raw()).ok_or(Reason::Credentials)?.pid;
        let (channel, file) = Channel::create(c"tollfree-ring").map_err(reason_for)?;
        let name =
            Name { own: fds.party(), peer: Party::default(), peer_pid, key: (Linux.inode(socket.raw()) as u32, 0) };
        let (hello, file) =
            (hello(ends.near, ends.far, name.key.0, name.own), fds.keep_fd(file).ok_or(Reason::Descriptors)?);
        match unix::send_fds(&Linux, socket.raw(), hello.as_flattened(), &[file.raw()]) {
            Ok(_) => Ok(Self { channel, file, allowance, ends, name }),
            Err(error) => {
                fds.close_fd(file);
                Err(reason_for(error))
            }
        }
    }

    fn is_answered(&self) -> bool {
        self.channel.peer().has_declared(flags::ATTACHED | flags::AGAIN)
    }

    fn finish(self, socket: Owned, fds: &impl InternalFds) -> Established {
        let Self { channel, file, allowance, ends: Ends { kind, owner: peer_user, .. }, name } = self;
        // Relaxed: the peer's flag has published them.
        let [inode, end, rest @ ..] = channel.peer().extension.answer.each_ref().map(|word| word.load(Relaxed));
        let doorbell = if (inode, end) == name.key {
            add_doorbell(fds, socket, Name { peer: party(rest), ..name })
        } else {
            fds.close_fd(socket);
            fds.find_doorbell(&|it| it.key == (inode, end) && it.peer_pid == name.peer_pid).map(|(found, _)| found)
        };
        Established {
            channel,
            side: 0,
            file,
            allowance: Some(allowance),
            doorbell,
            kind,
            peer_pid: name.peer_pid,
            peer_user,
        }
    }
}

/// The channel's file, the new doorbell's key and the caller, once they have come.
fn receive_hello(socket: &Owned, ends: Ends) -> Result<Option<(Owned, u32, Party)>, HandshakeError> {
    let mut hello = Hello::default();
    let unix::Received { length, fds: [file, ..], .. } =
        match unix::receive_fds(&Linux, socket.raw(), hello.as_flattened_mut()) {
            Err(Errno::AGAIN) => return Ok(None),
            Ok(received) if received.length > 0 => received,
            _ => return Err(Reason::PeerLeft.into()),
        };
    let [.., key, group, low, high] = hello.map(u32::from_ne_bytes);
    let caller = party([group, low, high]);
    let expected = self::hello(ends.far, ends.near, key, caller);
    if hello[..3] != expected[..3] {
        Err(Reason::Version.into())
    } else if length != size_of::<Hello>() || hello != expected {
        Err(Reason::Credentials.into())
    } else {
        Ok(Some((file.ok_or(HandshakeError::Never(Reason::Descriptors))?, key, caller)))
    }
}

/// Maps the channel, and chooses a doorbell. It takes the socket only if that is to be the doorbell.
fn answer(
    socket: &mut Option<Owned>,
    ends: Ends,
    (file, key, peer): (Owned, u32, Party),
    settings: &Settings<'_>,
    fds: &impl InternalFds,
) -> Outcome {
    let peer_pid = socket.as_ref().and_then(|socket| ends.admit(socket.raw())).ok_or(Reason::Credentials)?.pid;
    let allowance = Allowance::take(settings.max_memory).ok_or(HandshakeError::Never(Reason::Memory))?;
    let channel = Channel::open(file.as_fd(), 1);
    let channel = channel.map_err(|error| HandshakeError::Never(shortage(error).unwrap_or(Reason::Version)))?;
    let file = fds.keep_fd(file).ok_or(HandshakeError::Never(Reason::Descriptors))?;
    let own = fds.party();
    let fresh = Name { own, peer, peer_pid, key: (key, 1) };
    // The peer may have closed its end since anyone here looked.
    let is_open = |&(found, _): &(&'static Doorbell, Name)| {
        let is_open = Linux.poll([(found.fd(), 0)], 0) == [0];
        if !is_open {
            found.note_hung_up();
            fds.drop_doorbell(found);
        }
        is_open
    };
    let (doorbell, name) = match fds.find_doorbell(&|it| Name { key: fresh.key, ..*it } == fresh).filter(is_open) {
        Some((found, name)) => (Some(found), name),
        None => {
            socket.as_ref().inspect(|socket| allow_descriptors(socket, false));
            (socket.take().and_then(|socket| add_doorbell(fds, socket, fresh)), fresh)
        }
    };
    let words = [name.key.0, name.key.1 ^ 1, own.group, own.process as u32, (own.process >> 32) as u32];
    // Relaxed: the flag that follows publishes them.
    channel.own().extension.answer.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    Ok(Established {
        channel,
        side: 1,
        file,
        allowance: Some(allowance),
        doorbell,
        kind: ends.kind,
        peer_pid,
        peer_user: ends.owner,
    })
}

fn add_doorbell(fds: &impl InternalFds, socket: Owned, name: Name) -> Option<&'static Doorbell> {
    let _ = Linux.set_option(socket.raw(), libc::SOL_SOCKET, libc::SO_SNDBUF, &[crate::doorbell::SEND_BUFFER]);
    fds.add_doorbell(socket, name)
}
