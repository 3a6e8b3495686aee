//! Which transport an address takes.
//!
//! A process that listens at `IP:PORT` also takes each name on its own host under that address. So whoever asks for
//! `IP:PORT/NAME` tries that abstract socket first, and goes to the network only if it is not there. A node of a job
//! takes only that form, since its neighbour on the host has the same names.
//!
//! A node also takes each name under its address and its job's id, and asks its fellow nodes only for that form. So a
//! survivor of an old job finds nothing of a new one here, and goes to the network, whose handshake refuses it.
//!
//! Under `TOLLFREE_TRANSPORT=fabric` a name also has a **lookup** socket, which tells callers the holder's address.

use std::fmt::Display;
use std::io::{ErrorKind, Result};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use tollfree_fabric::digest;

use crate::address::{Address, Name, Node, Reach};
use crate::error;
use crate::network::settings::{Settings, resolve, settings};
use crate::network::{members, process};
use crate::peer::Peer;

const LOOKUP: &str = "lookup";

/// An abstract socket's name has no room for an address, and `@` is in no plain name.
fn spell(scope: impl Display, address: &Address<'_>) -> String {
    format!("@{:032x}", digest(format!("{scope}/{}", address.name).as_bytes()))
}

/// Stands for a node, among the nodes of its job.
fn job_scope(host: SocketAddr, settings: &Settings) -> String {
    format!("{host} of job {}", settings.job_id.unwrap_or(0))
}

pub fn take(address: &Address<'_>) -> Result<Name> {
    let settings = settings()?;
    if address.is_host_wide() || (!settings.listens() && !settings.is_forced) {
        return address.take_here();
    }
    let own = process::start(None)?.address().ok_or_else(process::no_address)?;
    let listener = address.listen(&spell(own, address))?;
    let mut name = match settings.root {
        Some(_) => {
            let listeners = vec![(address.listen(&spell(job_scope(own, settings), address))?, None)];
            let (service, name) = (address.service, address.name.to_owned());
            Name { service, address: format!("{own}/{name}"), name, listeners }
        }
        None => address.take_here()?,
    };
    name.listeners.push((listener, None));
    if settings.is_forced && settings.root.is_none() {
        name.listeners.push((address.listen(&spell(LOOKUP, address))?, Some(own.to_string())));
    }
    Ok(name)
}

/// Connects to the process that listens at `host`, if that is on this host and has the name.
fn nearby(host: SocketAddr, address: &Address<'_>) -> Result<Option<Reach>> {
    let spelling =
        if members::has_node_at(host) { spell(job_scope(host, settings()?), address) } else { spell(host, address) };
    match address.connect(&spelling) {
        Ok((socket, owner)) => Ok(Some(Reach::Here(socket, owner))),
        // Another user's squatting must not keep the name from being reached.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn reach(address: &Address<'_>) -> Result<Reach> {
    if address.is_host_wide() {
        return address.connect(address.name).map(|(socket, owner)| Reach::Here(socket, owner));
    }
    let settings = settings()?;
    let is_forced = settings.is_forced && address.is_own();
    // To a node, a plain name means its own first.
    let own = settings.root.as_ref().and_then(|_| process::own()?.address()).filter(|_| address.is_own());
    let host = address.host.map(resolve).transpose()?;
    if !is_forced
        && let Some(host) = host.or(own)
        && let Some(found) = nearby(host, address)?
    {
        return Ok(found);
    }
    match host.or(own.filter(|_| is_forced)) {
        Some(host) => Ok(Reach::There(Node::At(host))),
        None if is_forced => {
            read_lookup_reply(address.connect(&spell(LOOKUP, address))?.0, address).map(Node::At).map(Reach::There)
        }
        None => address.connect(address.name).map(|(socket, owner)| Reach::Here(socket, owner)),
    }
}

/// Finds a name that `peer` has given, by the way that `peer` came. It looks up no host, and dials none.
pub fn reach_back(address: &Address<'_>, peer: Peer) -> Result<Reach> {
    match address.host {
        _ if peer.is_remote() => Ok(Reach::There(Node::Behind(peer.session))),
        Some(host) => {
            let found = host.parse().ok().map(|host| nearby(host, address)).transpose()?;
            found.flatten().ok_or_else(|| address.not_found())
        }
        None => address.connect(address.name).map(|(socket, owner)| Reach::Here(socket, owner)),
    }
}

fn read_lookup_reply(socket: OwnedFd, address: &Address<'_>) -> Result<SocketAddr> {
    let mut text = [0; 128];
    tollfree_runtime::wait_readable(socket.as_fd(), None)?;
    let length = rustix::io::read(socket, &mut text).unwrap_or(0);
    String::from_utf8_lossy(&text[..length]).parse().map_err(|_| error::went_away(&format!("the {address}")))
}
