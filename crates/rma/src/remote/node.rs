//! Asking a process on another host for one of its exports.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use tollfree_fabric::{Answer, Channel, Fabric, Loss, StandIn, VERSION, Waker};
use tollfree_rma_protocol::beacon::Beacon;
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_rma_protocol::offer::{Offer, Verdict};

use super::process::{self, unredirected};
use super::{Import, settings};
use crate::bell::Bell;
use crate::connection::Connection;
use crate::{Access, Address, error};

/// A process that is reached through the network.
#[derive(Clone, Copy)]
pub enum Node {
    At(SocketAddr),
    /// The one at the far end of this session.
    Behind(u32),
}

/// A channel, and the bell that it stirs.
pub struct Line {
    /// It is taken only to be dropped.
    channel: Option<Channel>,
    pub bell: Arc<Bell>,
}

impl Line {
    #[inline]
    pub fn channel(&self) -> &Channel {
        self.channel.as_ref().expect("it is there until the line is dropped")
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let channel = self.channel.take();
        // A forked child has only a copy of its parent's engine.
        if process::own().is_some() { unredirected(|| drop(channel)) } else { std::mem::forget(channel) }
    }
}

fn explain(loss: Loss, host: SocketAddr, address: &Address<'_>) -> Error {
    let whom = format!("the process at {host}");
    match loss {
        Loss::Disconnected(libc::ECONNREFUSED) => {
            Error::new(ErrorKind::NotFound, format!("there is no {address}: nothing listens at {host}"))
        }
        Loss::Disconnected(number @ (libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ETIMEDOUT)) => {
            Error::new(ErrorKind::HostUnreachable, format!("cannot reach {host}: {}", Error::from_raw_os_error(number)))
        }
        Loss::Disconnected(_) => error::went_away(&whom),
        Loss::Silent => {
            let seconds = settings::timeout().unwrap_or(0) as f64 / 1e9;
            Error::new(ErrorKind::HostUnreachable, format!("{host} did not answer as tollfree within {seconds} s"))
        }
        Loss::Secret => Error::new(ErrorKind::PermissionDenied, format!("{whom} has another TOLLFREE_SECRET")),
        Loss::Job => {
            let message =
                format!("{whom} belongs to another job with the same TOLLFREE_ROOT: their ids (TOLLFREE_JOB) differ");
            Error::new(ErrorKind::PermissionDenied, message)
        }
        Loss::Version(theirs) => error::other_version(&whom, theirs, VERSION),
        Loss::Garbage => error::fault(Fault::Garbage, &whom),
    }
}

impl Node {
    /// Also returns the region's rights and length.
    pub fn import(self, address: &Address<'_>) -> Result<(Import, Access, usize)> {
        let (line, verdict, size, ()) = self.open(address, || Ok(((), None)))?;
        line.bell.remote.switch_on_if(true);
        Ok((Import::new(line), if verdict == Verdict::Read { Access::Read } else { Access::ReadWrite }, size as usize))
    }

    /// Connects to a listener or a server, through a link whose far side the fabric relays.
    pub fn connect(self, address: &Address<'_>) -> Result<Connection> {
        let (.., connection) = self.open(address, || {
            let ((link, [file, socket]), (beacon, page)) = (Link::create()?, Beacon::create()?);
            beacon.stand_in(true);
            let connection = Connection::new(link, Beacon::open(page.as_fd())?, Offer::bare(Verdict::Link))?;
            Ok((connection, Some(StandIn { link: Link::open(file.as_fd(), socket)?, beacon })))
        })?;
        connection.bell.remote.switch_on_if(true);
        Ok(connection)
    }

    /// `prepare` makes what the program will keep, and the stand-in for its peer, once for each try.
    fn open<T>(
        self,
        address: &Address<'_>,
        prepare: impl Fn() -> Result<(T, Option<StandIn>)>,
    ) -> Result<(Line, Verdict, u64, T)> {
        let fabric = process::start(if let Self::At(host) = self { Some(host) } else { None })?;
        let (bell, whom) = (Arc::new(Bell::new()?), format!("the {address}"));
        let stirred = bell.clone();
        let waker: Waker = Arc::new(move || stirred.stir());
        let mut may_retry = true;
        loop {
            let (session, is_old) = self.session(fabric, address, &bell, &waker)?;
            let (kept, stand_in) = prepare()?;
            let what = (address.service as u64, address.name);
            let channel = unredirected(|| fabric.open(session, what, stand_in, waker.clone()))?;
            let line = Line { channel: Some(channel), bell: bell.clone() };
            fabric.hand_back();
            match bell.wait(&(), Want::Bytes, || line.channel().answer())? {
                Answer::Given(verdict, size) => {
                    return error::admitted(verdict, &whom).map(|()| (line, verdict, size, kept));
                }
                Answer::Unknown => return Err(address.not_found()),
                // That session's peer had died unnoticed, and may be back.
                Answer::Lost if is_old && std::mem::take(&mut may_retry) => {}
                Answer::Lost => return Err(error::went_away(&whom)),
            }
        }
    }

    /// Also returns whether the session was there already, and another could be dialed.
    fn session(self, fabric: &Fabric, address: &Address<'_>, bell: &Bell, waker: &Waker) -> Result<(u32, bool)> {
        let host = match self {
            Self::At(host) => host,
            Self::Behind(session) => return Ok((session, false)),
        };
        // Asking libfabric about an address takes more time and stack than a fiber should spend.
        let (dial, is_old) = tollfree_runtime::blocking(|| fabric.dial(host, waker.clone())).map_err(|error| {
            let other = |error: Error| Error::new(error.kind(), format!("cannot reach {host}: {error}"));
            error.raw_os_error().map_or_else(
                || other(error),
                |number| match number {
                    libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH => {
                        explain(Loss::Disconnected(number), host, address)
                    }
                    _ => other(Error::from_raw_os_error(number)),
                },
            )
        })?;
        let session = bell.wait(&(), Want::Bytes, || dial.outcome())?;
        Ok((session.map_err(|loss| explain(loss, host, address))?, is_old))
    }
}
