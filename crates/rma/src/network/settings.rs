//! What the environment says about other hosts. It is read once.

use std::io::{Error, ErrorKind, Result};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use tollfree_fabric::{Job, Secret, digest};
use tollfree_socket::settings::parse_size;
use tollfree_sys::clock::{Nanos, SECOND};

use crate::error::invalid;
use crate::rank::{self, parsed, raw, text};

const SHORTEST_SECRET: usize = 16;

pub struct Settings {
    listen: Option<String>,
    /// Where node 0 listens, if this process is a node of a job.
    pub root: Option<String>,
    /// A digest of what tells this job from an earlier one with the same root. `None` if nothing does.
    pub job_id: Option<u64>,
    /// Whether even this host's names are reached through the network.
    pub is_forced: bool,
}

pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(|| {
        let choose = |value: &str| ["auto", "fabric"].iter().position(|word| word.eq_ignore_ascii_case(value));
        let is_forced = parsed("TOLLFREE_TRANSPORT", "auto or fabric", choose)? == Some(1);
        let job_id = rank::job_id().map(|id| digest(id.as_bytes()) as u64);
        Ok(Settings { listen: text("TOLLFREE_LISTEN"), root: text("TOLLFREE_ROOT"), job_id, is_forced })
    });
    SETTINGS.as_ref().map_err(|error| Error::new(error.kind(), error.to_string()))
}

impl Settings {
    pub fn job(&self) -> Result<Job> {
        let Some(root) = &self.root else { return Ok(Job::default()) };
        Ok(Job { root: digest(resolve(root)?.to_string().as_bytes()) as u64, id: self.job_id.unwrap_or(0) })
    }

    pub fn listens(&self) -> bool {
        self.listen.is_some() || self.root.is_some()
    }

    /// Where to listen. A node takes the interface that leads to the root, and the root's port plus its own number.
    /// One that another node has started takes any port.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        let given = |name: &str, text: &str| {
            let address = resolve(text).map_err(|error| Error::new(error.kind(), format!("{name}: {error}")))?;
            let why =
                format!("{name} is {text:?}: give the address of one interface, by which peers will know this process");
            if address.ip().is_unspecified() { Err(invalid(why)) } else { Ok(address) }
        };
        let listen = self.listen.as_ref().map(|listen| given("TOLLFREE_LISTEN", listen));
        let Some(root) = &self.root else { return listen.transpose() };
        let (root, (id, count)) = (given("TOLLFREE_ROOT", root)?, rank::numbered()?.unwrap_or((0, 1)));
        if rank::is_spawned() {
            return listen.unwrap_or_else(|| Ok(SocketAddr::new(facing(root)?.ip(), 0))).map(Some);
        }
        if root.port() == 0 || root.port().checked_add(count as u16 - 1).is_none() {
            return Err(invalid(format!(
                "TOLLFREE_ROOT is {root}: {count} nodes need as many ports from there, and not 0"
            )));
        }
        if id == 0 {
            return Ok(Some(root));
        }
        listen.unwrap_or_else(|| Ok(SocketAddr::new(facing(root)?.ip(), root.port() + id as u16))).map(Some)
    }
}

pub fn secret() -> Result<Secret> {
    let secret = raw("TOLLFREE_SECRET").filter(|secret| secret.len() >= SHORTEST_SECRET).ok_or_else(|| {
        let message = format!(
            "reaching or serving other hosts takes the job's secret: set TOLLFREE_SECRET to the same {SHORTEST_SECRET} or \
             more characters in every process, such as those of `openssl rand -hex 16`"
        );
        Error::new(ErrorKind::PermissionDenied, message)
    })?;
    Ok(Secret::new(secret.as_bytes()))
}

pub fn timeout() -> Result<Nanos> {
    let parse = |value: &str| value.parse().ok().filter(|seconds| (1.0..=86_400.0).contains(seconds));
    let seconds: Option<f64> = parsed("TOLLFREE_NODE_TIMEOUT", "a number of seconds from 1 to 86400", parse)?;
    Ok((seconds.unwrap_or(10.0) * SECOND as f64) as Nanos)
}

pub fn registration_limit() -> Result<Option<usize>> {
    let limit = parsed("TOLLFREE_MAX_REGISTERED", "a size such as 512M", |value| parse_size(value.as_bytes()).ok())?;
    Ok(limit.map(|limit| limit as usize))
}

/// The address that `HOOKS:PORT` stands for. Every process must choose alike, so IPv4 comes first.
pub fn resolve(text: &str) -> Result<SocketAddr> {
    let look_up = || {
        let found = tollfree_runtime::blocking(|| text.to_socket_addrs()).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => invalid(format!("{text:?} is not HOST:PORT")),
            _ => Error::new(ErrorKind::NotFound, format!("cannot find the host of {text:?}: {error}")),
        })?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| invalid(format!("{text:?} has no address")))
    };
    text.parse().or_else(|_| look_up())
}

/// The local address from which `peer` is reached. Connecting a datagram socket sends nothing.
fn facing(peer: SocketAddr) -> Result<SocketAddr> {
    let any = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
    socket.connect(peer).map_err(|error| Error::new(error.kind(), format!("no interface leads to {peer}: {error}")))?;
    socket.local_addr()
}
