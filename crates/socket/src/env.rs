//! What a connection needs from the process around it.

use rustix::fd::BorrowedFd;
use tollfree_observe::trace;
use tollfree_sys::{Kernel, RawFd};

use crate::doorbell::Doorbell;
use crate::handshake::{Established, Handshake, HandshakeError, InternalFds};
use crate::hello;
use crate::layout::Channel;
use crate::settings::Settings;
use crate::state::Role;

/// A connection's process: its kernel, its descriptors and its settings. It is a generic parameter, so that the fast
/// path stays inlined.
pub trait Env: Kernel + InternalFds + Sized {
    /// The process's settings.
    fn settings(&self) -> &Settings<'_>;

    /// Whether a step of the handshake may be taken now.
    fn may_promote(&self) -> bool;

    /// Takes that step.
    fn handshake(
        &self,
        handshake: &mut Handshake,
        socket: BorrowedFd<'_>,
        role: Role,
    ) -> Result<Established, HandshakeError> {
        handshake.step(socket, role, self.settings(), self)
    }

    /// Whether it may make a doorbell to its host's [gateway](crate::gateway) now.
    fn may_use_gateway(&self) -> bool {
        false
    }

    /// Gives a channel and its file to a new gateway. Returns the new doorbell, and the gateway's pid.
    fn resume(
        &self,
        channel: &Channel,
        file: RawFd,
        socket: BorrowedFd<'_>,
        is_private: bool,
    ) -> Option<(&'static Doorbell, u32)> {
        hello::resume(channel, file, socket, is_private, self.settings(), self.may_use_gateway().then_some(self))
    }

    /// Whether every wait for this socket is likely to come through this crate.
    fn sees_waits(&self) -> bool {
        true
    }

    /// Whether this process is a relay.
    fn is_relay(&self) -> bool {
        false
    }

    /// Whether an operator wants all bytes to go through the kernel for now.
    #[inline(always)]
    fn is_off(&self) -> bool {
        tollfree_observe::own::switches().is_off()
    }

    /// Whether the fast paths must leave every call to the general ones, as they must while it is off.
    #[inline(always)]
    fn is_diverted(&self) -> bool {
        self.is_off()
    }

    /// Whether another thread may be waiting for the connection's lock.
    fn is_lock_contended(&self) -> bool {
        true
    }

    /// Records an event, if a tracer is listening.
    fn trace(&self, _kind: trace::Kind, _subject: u32, _detail: u32) {}
}
