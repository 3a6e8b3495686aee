//! Asking a process on another host for one of its exports.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use tollfree_fabric::{Answer, Fabric, ProxyEnd, SessionError, VERSION, Waker};
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Verdict};

use crate::access::Access;
use crate::address::{Address, Node};
use crate::connection::Connection;
use crate::error;
use crate::network::process::{self, unredirected};
use crate::network::settings;
use crate::peer::Peer;
use crate::remote::circuit::RemoteCircuit;
use crate::remote::import::RemoteImport;
use crate::wait_set::WaitSet;

fn explain(cause: SessionError, host: SocketAddr, address: &Address<'_>) -> Error {
    let whom = format!("the process at {host}");
    match cause {
        SessionError::Disconnected(libc::ECONNREFUSED) => {
            Error::new(ErrorKind::NotFound, format!("there is no {address}: nothing listens at {host}"))
        }
        SessionError::Disconnected(number @ (libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ETIMEDOUT)) => {
            Error::new(ErrorKind::HostUnreachable, format!("cannot reach {host}: {}", Error::from_raw_os_error(number)))
        }
        SessionError::Disconnected(_) => error::went_away(&whom),
        SessionError::Silent => {
            let seconds = settings::timeout().unwrap_or(0) as f64 / 1e9;
            Error::new(ErrorKind::HostUnreachable, format!("{host} did not answer as tollfree within {seconds} s"))
        }
        SessionError::Secret => Error::new(ErrorKind::PermissionDenied, format!("{whom} has another TOLLFREE_SECRET")),
        SessionError::Job => {
            let message =
                format!("{whom} belongs to another job with the same TOLLFREE_ROOT: their ids (TOLLFREE_JOB) differ");
            Error::new(ErrorKind::PermissionDenied, message)
        }
        SessionError::Version(theirs) => error::other_version(&whom, theirs, VERSION),
        SessionError::Garbage => error::fault(Fault::Garbage, &whom),
    }
}

/// Also returns the region's rights and length.
pub fn import(node: Node, address: &Address<'_>) -> Result<(RemoteImport, Access, usize)> {
    let (remote, verdict, size, ()) = open(node, address, || Ok(((), None)))?;
    remote.wait_set.poller.enable_if(true);
    Ok((
        RemoteImport::new(remote),
        if verdict == Verdict::Read { Access::Read } else { Access::ReadWrite },
        size as usize,
    ))
}

/// Connects to a listener or a server, through a link whose far side the fabric's proxy holds.
pub fn connect(node: Node, address: &Address<'_>) -> Result<Connection> {
    let (remote, .., mut connection) = open(node, address, || {
        let ((link, [file, socket]), (liveness, page)) = (Link::create()?, LivenessWord::create()?);
        liveness.mirror_remote(true);
        let connection = Connection::new(link, LivenessWord::open(page.as_fd())?, Offer::bare(Verdict::Link))?;
        Ok((connection, Some(ProxyEnd { link: Link::open(file.as_fd(), socket)?, liveness })))
    })?;
    connection.peer = Peer { node: remote.node, process: None, session: remote.circuit().session(), ..connection.peer };
    connection.wait_set.poller.enable_if(true);
    Ok(connection)
}

/// `prepare` makes what the program will keep, and the proxy's end for its peer, once for each try.
fn open<T>(
    node: Node,
    address: &Address<'_>,
    prepare: impl Fn() -> Result<(T, Option<ProxyEnd>)>,
) -> Result<(RemoteCircuit, Verdict, u64, T)> {
    let fabric = process::start(if let Node::At(host) = node { Some(host) } else { None })?;
    let (wait_set, whom) = (Arc::new(WaitSet::new()?), format!("the {address}"));
    let woken = wait_set.clone();
    let waker: Waker = Arc::new(move || woken.wake_all());
    let mut may_retry = true;
    loop {
        let (session, is_old) = find_session(node, fabric, address, &wait_set, &waker)?;
        let (kept, proxy_end) = prepare()?;
        let what = (address.service as u64, address.name);
        let circuit = unredirected(|| fabric.open(session, what, proxy_end, waker.clone()))?;
        let remote = RemoteCircuit::new(fabric, circuit, wait_set.clone());
        fabric.stop_driving();
        match wait_set.wait(&(), Want::Bytes, || remote.circuit().answer())? {
            Answer::Given(verdict, size) => {
                return error::admitted(verdict, &whom).map(|()| (remote, verdict, size, kept));
            }
            Answer::Unknown => return Err(address.not_found()),
            // That session's peer had died unnoticed, and may be back.
            Answer::Lost if is_old && std::mem::take(&mut may_retry) => {}
            Answer::Lost => return Err(error::went_away(&whom)),
        }
    }
}

/// Also returns whether the session was there already, and another could be dialed.
fn find_session(
    node: Node,
    fabric: &Fabric,
    address: &Address<'_>,
    wait_set: &WaitSet,
    waker: &Waker,
) -> Result<(u32, bool)> {
    let host = match node {
        Node::At(host) => host,
        Node::Behind(session) => return Ok((session, false)),
    };
    // Asking libfabric about an address takes more time and stack than a fiber should spend.
    let (dial, is_old) = tollfree_runtime::blocking(|| fabric.dial(host, waker.clone())).map_err(|error| {
        let other = |error: Error| Error::new(error.kind(), format!("cannot reach {host}: {error}"));
        error.raw_os_error().map_or_else(
            || other(error),
            |number| match number {
                libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH => {
                    explain(SessionError::Disconnected(number), host, address)
                }
                _ => other(Error::from_raw_os_error(number)),
            },
        )
    })?;
    let session = wait_set.wait(&(), Want::Bytes, || dial.outcome())?;
    Ok((session.map_err(|cause| explain(cause, host, address))?, is_old))
}
