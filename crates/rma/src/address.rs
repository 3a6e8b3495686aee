//! Names, and the abstract Unix sockets behind them, which the kernel removes however their owner ends.
//!
//! A socket is called `tollfree/SERVICE/USER/NAME`. Anyone can bind any such name, so whoever connects checks that
//! `USER` is behind it. The version is not in the name but in the offer, so that a mismatch is reported as one.
//!
//! A process that listens for other hosts also has each name under its own address: `network::names` says how.

use std::io::{Error, ErrorKind, Result};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;
use tollfree_sys::fd::Owned;
use tollfree_sys::unix;

use crate::error::invalid;
use crate::fork::Uninherited;
use crate::peer::Peer;
use crate::rank;

const LONGEST: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A name that starts with this belongs to the host, even in a node, whose other names are its own.
pub const HOST_WIDE: &str = "tollfree.host.";
/// The address of a job of one that does not listen. Names behind it are this user's, on this host.
pub const NOWHERE: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0));

/// Calls `open` until its name is there, or it fails for another reason.
pub fn until_found<T>(mut open: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                tollfree_fiber::sleep((start.elapsed() / 4).clamp(RETRY_INTERVAL, LONGEST_PAUSE))?;
            }
            outcome => return outcome,
        }
    }
}

/// What a name stands for. Each has names of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceKind {
    Region,
    Stream,
    Rpc,
}

impl ServiceKind {
    fn word(self) -> &'static str {
        match self {
            Self::Region => "region",
            Self::Stream => "stream",
            Self::Rpc => "server",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Address<'a> {
    pub service: ServiceKind,
    /// `HOST:PORT`, as it was given.
    pub host: Option<&'a str>,
    user: u32,
    pub name: &'a str,
}

/// Where an address leads.
pub enum Reach {
    /// To this socket, on which its owner's offer will come.
    Here(OwnedFd, Peer),
    #[cfg_attr(not(feature = "fabric"), expect(dead_code))]
    There(Node),
}

/// A process that is reached through the network.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "fabric"), expect(dead_code))]
pub enum Node {
    At(SocketAddr),
    /// The one at the far end of this session.
    Behind(u32),
}

/// A name that was taken, for an acceptor to listen on.
pub struct Name {
    pub service: ServiceKind,
    pub name: String,
    /// The form that means the same to every user.
    pub address: String,
    /// Each with the text that its callers get in place of an offer, if any.
    pub listeners: Vec<(Uninherited<Owned>, Option<String>)>,
}

impl<'a> Address<'a> {
    /// One of this user's names.
    pub fn own(service: ServiceKind, name: &'a str) -> Result<Self> {
        let allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        if let Some(letter) = name.chars().find(|&letter| !allowed(letter)) {
            return Err(invalid(format!(
                "the name {name:?} has {letter:?}: use ASCII letters, digits, '.', '_' and '-'"
            )));
        }
        if !(1..=LONGEST).contains(&name.len()) {
            return Err(invalid(format!("the name {name:?} must have from 1 to {LONGEST} characters")));
        }
        Ok(Self { service, host: None, user: geteuid().as_raw(), name })
    }

    /// `NAME`, `UID/NAME` or `HOST:PORT/NAME`.
    pub fn parse(service: ServiceKind, text: &'a str) -> Result<Self> {
        let malformed = || invalid(format!("the address {text:?} is not NAME, UID/NAME or HOST:PORT/NAME"));
        let Some((user, name)) = text.split_once('/') else {
            return if text.contains(':') { Err(malformed()) } else { Self::own(service, text) };
        };
        if user.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok()) {
            return Ok(Self {
                host: Some(user).filter(|host| host.parse() != Ok(NOWHERE)),
                ..Self::own(service, name)?
            });
        }
        Ok(Self { user: user.parse().map_err(|_| malformed())?, ..Self::own(service, name)? })
    }

    /// The form that means the same to every user.
    pub fn absolute(&self) -> String {
        format!("{}/{}", self.user, self.name)
    }

    /// Whether it is one of this user's.
    pub fn is_own(&self) -> bool {
        self.user == geteuid().as_raw()
    }

    #[cfg(feature = "fabric")]
    pub fn is_host_wide(&self) -> bool {
        self.host.is_none() && self.name.starts_with(HOST_WIDE)
    }

    /// Takes the name for this host alone.
    pub fn take_here(&self) -> Result<Name> {
        let listeners = vec![(self.listen(self.name)?, None)];
        Ok(Name { service: self.service, name: self.name.to_owned(), address: self.absolute(), listeners })
    }

    /// `spelling` is the name, or what stands for it.
    fn socket(&self, spelling: &str) -> Result<(Owned, SocketAddrUnix)> {
        let name = unix::abstract_name(format_args!("tollfree/{}/{}/{spelling}", self.service.word(), self.user))?;
        Ok((unix::socket()?, name))
    }

    pub fn listen(&self, spelling: &str) -> Result<Uninherited<Owned>> {
        let (socket, name) = self.socket(spelling)?;
        let socket = Uninherited::new(socket);
        // A name that was just given up lives on while a child that another thread is starting holds a copy.
        for _ in 0..25 {
            match net::bind(&socket, &name) {
                Err(Errno::ADDRINUSE) => tollfree_fiber::sleep(RETRY_INTERVAL)?,
                bound => return Ok(bound.and_then(|()| net::listen(&socket, -1)).map(|()| socket)?),
            }
        }
        Err(Error::new(ErrorKind::AddrInUse, format!("there is a {self} already")))
    }

    pub fn not_found(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("there is no {self}"))
    }

    pub fn connect(&self, spelling: &str) -> Result<(OwnedFd, Peer)> {
        let (socket, name) = self.socket(spelling)?;
        rank::label(&socket);
        loop {
            match net::connect(&socket, &name) {
                // The backlog is full, and a Unix socket gives no event for the end of that.
                Err(Errno::AGAIN) => tollfree_fiber::sleep(RETRY_INTERVAL)?,
                Err(Errno::CONNREFUSED) => return Err(self.not_found()),
                connected => break connected?,
            }
        }
        let owner = Peer::at(socket.as_fd())?;
        if owner.user() != Some(self.user) {
            let message = format!("the {self} is held by a process that is not known to be user {}'s", self.user);
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok((socket.into(), owner))
    }

    /// The shortest form that this user can import.
    fn relative(&self) -> String {
        match self.host {
            Some(host) => format!("{host}/{}", self.name),
            None if self.is_own() => self.name.to_owned(),
            None => self.absolute(),
        }
    }
}

impl fmt::Display for Address<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} named {:?}", self.service.word(), self.relative())
    }
}

/// The addresses of all regions that are exported by name in this network namespace, sorted.
///
/// This user's appear as `NAME` and others' as `UID/NAME`, as [`Import::open`](crate::Import::open) takes them. Being
/// listed does not mean that the exporter's rule will let this process in.
pub fn exports() -> Result<Vec<String>> {
    const TABLE: &str = "/proc/thread-self/net/unix";
    /// The flags of a listening socket.
    const LISTENING: &str = "00010000";
    let table = tollfree_runtime::blocking(|| fs::read(TABLE));
    let table = table.map_err(|error| Error::new(error.kind(), format!("cannot read {TABLE}: {error}")))?;
    let listed = |remote: &str| match remote.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, LISTENING, _, _, _, path] => {
            let address = path.strip_prefix("@tollfree/region/").filter(|address| address.contains('/'))?;
            Some(Address::parse(ServiceKind::Region, address).ok()?.relative())
        }
        _ => None,
    };
    let mut found: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(listed).collect();
    found.sort();
    found.dedup();
    Ok(found)
}
