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
//! zeros for the inodes. So does an end that [asks its gateway](crate::gateway::request).

use core::mem;

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::net;
use tollfree_observe::Reason;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, unix};

use crate::budget;
pub use crate::budget::Allowance;
use crate::discovery::Discovery;
use crate::discovery::diag::{Ends, shortage};
use crate::gateway::request::{self, Answer, Request};
pub use crate::hello::{Established, HandshakeError, offer_as_gateway};
use crate::hello::{Offer, Outcome, answer, reason_for, receive_hello};
pub use crate::internal_fds::InternalFds;
use crate::kind::Kind;
pub use crate::layout::VERSION;
use crate::layout::flags;
use crate::order;
use crate::rendezvous::folder::{Folder, Unusable};
use crate::rendezvous::search::{Proven, Search};
use crate::rendezvous::unix as volume;
use crate::settings::{Rendezvous, Settings};
use crate::state::Role;
use crate::stranger::{self, allow_descriptors, discard};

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
    /// A TCP socket waits for its gateway, which has last given this reason for that.
    Asking(Owned, Reason),
}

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

    /// Whether it waits for a gateway.
    pub(crate) fn is_asking(&self) -> bool {
        matches!(self.0, State::Asking(..) | State::Accepted(_, Ends { is_remote: true, .. }))
    }

    /// Asks this host's gateway for a channel, with a request that the caller may `complete`.
    pub(crate) fn ask_gateway(
        &mut self,
        socket: BorrowedFd<'_>,
        complete: impl FnOnce(Request) -> Request,
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) -> Result<(), Reason> {
        let (gateway, request) = request::call(socket, settings)?;
        let gateway = fds.keep_fd(gateway).ok_or(Reason::Descriptors)?;
        allow_descriptors(&gateway, true);
        if let Err(error) = request::ask(gateway.raw(), complete(request), socket.as_raw_fd(), None) {
            fds.close_fd(gateway);
            return Err(shortage(error).unwrap_or(Reason::GatewayDown));
        }
        self.abandon(settings, fds);
        self.0 = State::Asking(gateway, Reason::NoAnswer);
        Ok(())
    }

    /// Goes on to the hello, if the gateway has sent one.
    fn hear_gateway(&mut self, fds: &impl InternalFds) -> Result<(), HandshakeError> {
        let State::Asking(gateway, reason) = &mut self.0 else { return Ok(()) };
        match request::answer(gateway) {
            Answer::Wait(given) => {
                *reason = given.unwrap_or(*reason);
                Err(HandshakeError::NotYet(*reason))
            }
            Answer::Refused(given) => {
                self.forget(fds);
                Err(HandshakeError::NotYet(given.filter(|&it| it != Reason::NoAnswer).unwrap_or(Reason::GatewayDown)))
            }
            Answer::Granted => {
                if let State::Asking(gateway, _) = mem::take(&mut self.0) {
                    let ends = Ends { is_remote: true, ..Ends::proven(Kind::Tcp, gateway.raw()) };
                    self.0 = State::Accepted(gateway, ends);
                }
                Ok(())
            }
        }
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
        self.hear_gateway(fds)?;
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
            State::Listening(fd, _)
            | State::Accepted(fd, _)
            | State::Calling(fd, _)
            | State::Proven(fd, _)
            | State::Asking(fd, _) => {
                fds.close_fd(fd);
            }
            State::Searching(search) => search.forget(fds),
            State::Published(listener) => fds.close_fd(listener.into_fd()),
            State::Offered(fd, offer) => [fd, offer.file].into_iter().for_each(|fd| fds.close_fd(fd)),
        }
    }
}
