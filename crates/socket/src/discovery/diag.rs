//! Who is at the far end of a connection, according to `sock_diag`.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use tollfree_observe::Reason;
use tollfree_sys::unix;
use tollfree_sys::{Kernel, Linux, RawFd};

use super::netlink::{Netlink, attribute, attribute_word, field, word};
use crate::kind::{ESTABLISHED, Kind, Progress, TcpCounts};

/// The two sockets of one connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub kind: Kind,
    /// Their inodes.
    pub near: u32,
    pub far: u32,
    /// The owner of the far socket. Only a process of this user may share the connection's memory. It may be
    /// [unmapped](unix::is_unmapped), and then proves nothing.
    pub owner: u32,
    /// Whether the far socket is on another host, and a gateway stands in for its holder.
    pub is_remote: bool,
}

/// What `sock_diag` reports of a socket. The inode is zero until the socket is accepted.
struct Found {
    inode: u32,
    owner: u32,
    peer: u32,
    is_established: bool,
}

/// How far the bytes of a TCP socket have come.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    /// Those that have arrived, and that its owner has not read.
    pub unread: u32,
    /// Those that its owner has written, and that the far end has not acknowledged.
    pub unacknowledged: u32,
    /// Those that it has.
    pub acknowledged: u64,
}

impl Queues {
    /// Those of the socket with these two ends in this network namespace, whoever owns it. `None` if there is none, or if
    /// the kernel cannot be asked.
    pub fn of(local: SocketAddr, remote: SocketAddr) -> Option<Self> {
        Diagnostics::open().ok()?.queues(local, remote)
    }
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The index of the loopback device in every network namespace.
const LOOPBACK: u32 = 1;
const SHOW_PEER: u32 = 0x04;
const PEER: u16 = 2;
/// The size of `inet_diag_msg`, the attribute that holds a `tcp_info`, and the flag that asks for it.
const TCP_HEADER: usize = 72;
const INFO: u16 = 2;
const SHOW_INFO: u8 = 1 << (INFO - 1);
const NO_COOKIE: [u8; 8] = [0xff; 8];

/// A netlink socket on which to ask about other sockets.
pub(crate) struct Diagnostics(Netlink);

impl Diagnostics {
    pub fn open() -> Result<Self, Reason> {
        Netlink::open(Some(SOCK_DIAG)).map(Self).map_err(refusal)
    }

    /// Identifies a TCP connection. Finding the near socket too proves that this is its network namespace.
    ///
    /// Both addresses must be this host's. A transparent proxy has two sockets with each other's addresses, which are
    /// not each other's peers.
    pub fn tcp(&self, socket: RawFd, inode: u64, local: SocketAddr, remote: SocketAddr) -> Result<Ends, Reason> {
        let (far_device, near_device) = (device_of(remote.ip())?, device_of(local.ip())?);
        // A socket that is bound to a device is found only under that device: the near socket's, or its own address's.
        let bound = Linux.option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX).map_or(0, |[device]| device);
        let find = |own, other, device| match self.find_tcp(own, other, device) {
            Err(Reason::NotLocal) if bound != 0 && bound != device => self.find_tcp(own, other, bound),
            found => found,
        };
        Ends::of(Kind::Tcp, inode, &find(local, remote, near_device)?, &find(remote, local, far_device)?)
    }

    /// Identifies a Unix connection.
    pub fn unix(&self, inode: u64) -> Result<Ends, Reason> {
        let near = self.find_unix(inode as u32)?;
        if near.peer == 0 {
            return Err(Reason::NoAnswer);
        }
        let far = self.find_unix(near.peer)?;
        if far.peer == near.inode { Ends::of(Kind::Unix, inode, &near, &far) } else { Err(Reason::NotLocal) }
    }

    /// Whether any process still holds this Unix socket.
    pub fn is_open(&self, inode: u64) -> bool {
        self.ask_unix(inode as u32, 0, &mut [0; 512]).is_ok()
    }

    /// The inode of the far end of a Unix socket of any type.
    pub fn peer_of(&self, inode: u32) -> Option<u32> {
        attribute(self.ask_unix(inode, SHOW_PEER, &mut [0; 512]).ok()?, 16, PEER).filter(|&peer| peer != 0)
    }

    /// The `SO_COOKIE` of the far end of a Unix socket, which no other socket has had since the machine started.
    pub fn cookie_of_peer(&self, inode: u32) -> Option<[u32; 2]> {
        let mut reply = [0; 512];
        let reply = self.ask_unix(self.peer_of(inode)?, SHOW_PEER, &mut reply).ok()?;
        Some([word(reply, 8)?, word(reply, 12)?]).filter(|_| attribute(reply, 16, PEER) == Some(inode))
    }

    /// The size of a Unix socket's receive buffer.
    pub fn receive_buffer(&self, inode: u32) -> Option<u32> {
        const SHOW_MEMORY: u32 = 0x20;
        const MEMORY: u16 = 5;
        attribute_word(self.ask_unix(inode, SHOW_MEMORY, &mut [0; 512]).ok()?, 16, MEMORY, 1)
    }

    /// Whether any process still holds the TCP socket with these addresses, in whatever state.
    pub fn is_held(&self, local: SocketAddr, remote: SocketAddr) -> bool {
        match self.find_tcp(local, remote, 0) {
            Ok(found) => found.inode != 0,
            Err(reason) => reason != Reason::NotLocal,
        }
    }

    /// The inode of the TCP socket with these addresses and, if it is established, how far it has come.
    pub fn examine(&self, local: SocketAddr, remote: SocketAddr) -> Option<(u32, Option<Progress>)> {
        let mut reply = [0; 1024];
        let (found, reply) = self.ask_tcp((local, remote), 0, SHOW_INFO, &mut reply).ok()?;
        let info = core::array::from_fn(|index| attribute_word(reply, TCP_HEADER, INFO, index).unwrap_or(0));
        Some((found.inode, found.is_established.then(|| TcpCounts::from_info(info).progress())))
    }

    /// The queues of the TCP socket with these addresses.
    pub fn queues(&self, local: SocketAddr, remote: SocketAddr) -> Option<Queues> {
        /// Where `tcpi_bytes_acked` is, in words.
        const ACKED: usize = 30;
        let device = if let SocketAddr::V6(local) = local { local.scope_id() } else { 0 };
        let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
        let mut reply = [0; 1024];
        let (_, reply) = self.ask_tcp((plain(local), plain(remote)), device, SHOW_INFO, &mut reply).ok()?;
        let info = |index| attribute_word(reply, TCP_HEADER, INFO, index).map(u64::from);
        let acknowledged = info(ACKED)? | info(ACKED + 1)? << 32;
        Some(Queues { unread: word(reply, 56)?, unacknowledged: word(reply, 60)?, acknowledged })
    }

    fn find_tcp(&self, local: SocketAddr, remote: SocketAddr, device: u32) -> Result<Found, Reason> {
        self.ask_tcp((local, remote), device, 0, &mut [0; 512]).map(|(found, _)| found)
    }

    fn ask_tcp<'a>(
        &self,
        (local, remote): (SocketAddr, SocketAddr),
        device: u32,
        shown: u8,
        reply: &'a mut [u8],
    ) -> Result<(Found, &'a [u8]), Reason> {
        let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let request: [&[u8]; 7] = [
            &[family as u8, libc::IPPROTO_TCP as u8, shown, 0, 0xff, 0xff, 0xff, 0xff],
            &local.port().to_be_bytes(),
            &remote.port().to_be_bytes(),
            &address_bytes(local.ip()),
            &address_bytes(remote.ip()),
            &device.to_ne_bytes(),
            &NO_COOKIE,
        ];
        let reply = self.ask(&request, reply)?;
        let parse = || {
            let end = |port_at, address_at| {
                let address = match i32::from(*reply.first()?) {
                    libc::AF_INET => IpAddr::from(Ipv4Addr::from(field::<4>(reply, address_at)?)),
                    _ => Ipv6Addr::from(field::<16>(reply, address_at)?).to_canonical(),
                };
                Some(SocketAddr::new(address, u16::from_be_bytes(field(reply, port_at)?)))
            };
            // Asked for a connection that does not exist, the kernel describes the listener on that port.
            let (same, is_established) = (end(4, 8)? == local && end(6, 24)? == remote, *reply.get(1)? == ESTABLISHED);
            same.then_some(Found { owner: word(reply, 64)?, inode: word(reply, 68)?, peer: 0, is_established })
        };
        parse().map(|found| (found, reply)).ok_or(Reason::NotLocal)
    }

    fn find_unix(&self, inode: u32) -> Result<Found, Reason> {
        const SHOW_OWNER: u32 = 0x40;
        // Since Linux 5.3.
        const OWNER: u16 = 7;
        let mut reply = [0; 512];
        let reply = self.ask_unix(inode, SHOW_PEER | SHOW_OWNER, &mut reply)?;
        let (owner, peer) = (attribute(reply, 16, OWNER).ok_or(Reason::NoDiagnostics)?, attribute(reply, 16, PEER));
        Ok(Found { inode, peer: peer.unwrap_or(0), owner, is_established: reply.get(2) == Some(&ESTABLISHED) })
    }

    fn ask_unix<'a>(&self, inode: u32, shown: u32, reply: &'a mut [u8]) -> Result<&'a [u8], Reason> {
        let request: [&[u8]; 4] = [
            &[libc::AF_UNIX as u8, 0, 0, 0, 0xff, 0xff, 0xff, 0xff],
            &inode.to_ne_bytes(),
            &shown.to_ne_bytes(),
            &NO_COOKIE,
        ];
        Some(self.ask(&request, reply)?).filter(|reply| word(reply, 4) == Some(inode)).ok_or(Reason::NotLocal)
    }

    fn ask<'a>(&self, parts: &[&[u8]], reply: &'a mut [u8]) -> Result<&'a [u8], Reason> {
        let reason = |error| if error == Errno::NOENT { Reason::NotLocal } else { refusal(error) };
        self.0.ask(SOCK_DIAG_BY_FAMILY, parts, reply).map_err(reason)
    }
}

/// The device that has this address, if the routing tables say that it is one of this namespace's own.
pub(super) fn device_of(address: IpAddr) -> Result<u32, Reason> {
    const RTM_F_FIB_MATCH: u32 = 0x2000;
    const ROUTE_HEADER: usize = 12;
    if address.is_loopback() {
        return Ok(LOOPBACK);
    }
    let (family, size) = if address.is_ipv4() { (libc::AF_INET, 4) } else { (libc::AF_INET6, 16) };
    let request: [&[u8]; 5] = [
        &[family as u8, 8 * size, 0, 0, 0, 0, 0, 0],
        &RTM_F_FIB_MATCH.to_ne_bytes(),
        &u16::from(4 + size).to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &address_bytes(address)[..size.into()],
    ];
    let mut reply = [0; 512];
    let route = Netlink::open(None).map_err(refusal)?.ask(libc::RTM_GETROUTE, &request, &mut reply);
    let route = route.map_err(|error| shortage(error).unwrap_or(Reason::NotLocal))?;
    let is_local = route.get(7) == Some(&libc::RTN_LOCAL);
    attribute(route, ROUTE_HEADER, libc::RTA_OIF).filter(|_| is_local).ok_or(Reason::NotLocal)
}

fn refusal(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::NoDiagnostics)
}

impl Ends {
    fn of(kind: Kind, inode: u64, near: &Found, far: &Found) -> Result<Self, Reason> {
        if u64::from(near.inode) != inode || near.inode == far.inode || !near.is_established || !far.is_established {
            Err(Reason::NotLocal)
        } else if far.inode == 0 {
            // Until it is accepted, the far socket shows root as its owner.
            Err(Reason::NoAnswer)
        } else {
            Ok(Self { kind, near: near.inode, far: far.inode, owner: far.owner, is_remote: false })
        }
    }

    /// For a peer that a rendezvous has proved to be on this meeting socket.
    pub fn proven(kind: Kind, meeting: RawFd) -> Self {
        let owner = unix::credentials(meeting).map_or(u32::MAX, |peer| peer.uid);
        Self { kind, near: 0, far: 0, owner, is_remote: false }
    }

    /// The process behind a handshake's socket, if it belongs to the owner of the far end.
    pub fn admit(&self, socket: RawFd) -> Option<unix::Credentials> {
        unix::credentials(socket).ok().filter(|caller| caller.uid == self.owner)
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
