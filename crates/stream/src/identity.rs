//! Who is at the far end of a connection, according to the kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tollfree_mem::users::is_unmapped;
use tollfree_observe::Reason;

use crate::sys::{self, ESTABLISHED};

/// The two sockets of one connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub near: u32,
    pub far: u32,
    /// The owner of the far socket. Only a process of this user may share the connection's memory.
    pub owner: u32,
}

/// What `sock_diag` reports of a socket. The inode is zero until the socket is accepted.
struct Found {
    inode: u32,
    owner: u32,
    peer: u32,
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const MESSAGE_HEADER: usize = 16;
const NO_COOKIE: [u8; 8] = [0xff; 8];

/// A netlink socket on which to ask about other sockets.
pub(crate) struct Diagnostics(OwnedFd);

impl Diagnostics {
    pub fn open() -> Result<Self, Reason> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        match net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG)) {
            Ok(socket) => Ok(Self(socket)),
            Err(error) => Err(shortage(error).unwrap_or(Reason::NoDiagnostics)),
        }
    }

    /// Identifies a TCP connection. Finding the near socket too proves that this is its network namespace.
    pub fn tcp(&self, inode: u64, local: SocketAddr, remote: SocketAddr) -> Result<Ends, Reason> {
        Ends::of(inode, &self.find_tcp(local, remote)?, &self.find_tcp(remote, local)?)
    }

    /// Identifies a Unix connection.
    pub fn unix(&self, inode: u64) -> Result<Ends, Reason> {
        let near = self.find_unix(inode as u32)?;
        if near.peer == 0 {
            return Err(Reason::NoAnswer);
        }
        let far = self.find_unix(near.peer)?;
        if far.peer == near.inode { Ends::of(inode, &near, &far) } else { Err(Reason::NotLocal) }
    }

    /// Whether any process still holds this connected Unix socket.
    pub fn is_open(&self, inode: u64) -> bool {
        self.find_unix(inode as u32).is_ok()
    }

    fn find_tcp(&self, local: SocketAddr, remote: SocketAddr) -> Result<Found, Reason> {
        let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let mut reply = [0; 512];
        let request: [&[u8]; 7] = [
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0, 0xff, 0xff, 0xff, 0xff],
            &local.port().to_be_bytes(),
            &remote.port().to_be_bytes(),
            &address_bytes(local.ip()),
            &address_bytes(remote.ip()),
            &[0; 4],
            &NO_COOKIE,
        ];
        let reply = self.ask(&request, &mut reply)?;
        let parse = || {
            let end = |port_at, address_at| {
                let address = match i32::from(reply[0]) {
                    libc::AF_INET => IpAddr::from(Ipv4Addr::from(field::<4>(reply, address_at)?)),
                    _ => Ipv6Addr::from(field::<16>(reply, address_at)?).to_canonical(),
                };
                Some(SocketAddr::new(address, u16::from_be_bytes(field(reply, port_at)?)))
            };
            // Asked for a connection that does not exist, the kernel describes the listener on that port.
            let same = *reply.get(1)? == ESTABLISHED && end(4, 8)? == local && end(6, 24)? == remote;
            same.then_some(Found { owner: word(reply, 64)?, inode: word(reply, 68)?, peer: 0 })
        };
        parse().ok_or(Reason::NotLocal)
    }

    fn find_unix(&self, inode: u32) -> Result<Found, Reason> {
        const SHOW_PEER_AND_OWNER: u32 = 0x04 | 0x40;
        const PEER: u32 = 2;
        // Since Linux 5.3.
        const OWNER: u32 = 7;
        let mut reply = [0; 512];
        let request: [&[u8]; 4] = [
            &[libc::AF_UNIX as u8, 0, 0, 0, 0xff, 0xff, 0xff, 0xff],
            &inode.to_ne_bytes(),
            &SHOW_PEER_AND_OWNER.to_ne_bytes(),
            &NO_COOKIE,
        ];
        let reply = self.ask(&request, &mut reply)?;
        if reply.get(2) != Some(&ESTABLISHED) || word(reply, 4) != Some(inode) {
            return Err(Reason::NotLocal);
        }
        let (mut peer, mut owner, mut at) = (0, None, 16);
        while let Some(attribute) = word(reply, at) {
            match attribute >> 16 {
                PEER => peer = word(reply, at + 4).unwrap_or(0),
                OWNER => owner = word(reply, at + 4),
                _ => {}
            }
            at += (attribute as u16 as usize).max(4).next_multiple_of(4);
        }
        Ok(Found { inode, peer, owner: owner.ok_or(Reason::NoDiagnostics)? })
    }

    /// Sends the parts as one request, and returns the body of the reply. The kernel answers within the `send`.
    fn ask<'a>(&self, parts: &[&[u8]], reply: &'a mut [u8]) -> Result<&'a [u8], Reason> {
        let (mut request, mut length) = ([0; 80], MESSAGE_HEADER);
        for part in parts {
            request[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        request[..4].copy_from_slice(&(length as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        let (length, _) = net::send(&self.0, &request[..length], SendFlags::empty())
            .and_then(|_| net::recv(&self.0, &mut *reply, RecvFlags::empty()))
            .map_err(|error| shortage(error).unwrap_or(Reason::NoDiagnostics))?;
        match reply.get(MESSAGE_HEADER..length) {
            Some(body) if field(reply, 4) == Some(SOCK_DIAG_BY_FAMILY.to_ne_bytes()) => Ok(body),
            Some(body) if word(body, 0) == Some(-libc::ENOENT as u32) => Err(Reason::NotLocal),
            _ => Err(Reason::NoDiagnostics),
        }
    }
}

impl Ends {
    fn of(inode: u64, near: &Found, far: &Found) -> Result<Self, Reason> {
        if u64::from(near.inode) != inode || near.inode == far.inode {
            Err(Reason::NotLocal)
        } else if far.inode == 0 {
            // Until it is accepted, the far socket shows root as its owner.
            Err(Reason::NoAnswer)
        } else if is_unmapped(far.owner) {
            Err(Reason::Credentials)
        } else {
            Ok(Self { near: near.inode, far: far.inode, owner: far.owner })
        }
    }

    /// The process behind a rendezvous socket, if it belongs to the owner of the far end.
    pub fn admit(&self, socket: BorrowedFd<'_>) -> Option<sys::Credentials> {
        sys::credentials(socket.as_fd()).ok().filter(|caller| caller.uid == self.owner)
    }
}

/// The reason for an error that may pass.
pub(crate) fn shortage(error: Errno) -> Option<Reason> {
    match error {
        Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => Some(Reason::Descriptors),
        Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC | Errno::FBIG => Some(Reason::Memory),
        _ => None,
    }
}

fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}
