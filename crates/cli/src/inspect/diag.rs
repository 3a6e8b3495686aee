//! All the stream sockets of a network namespace, from `sock_diag`. The offsets are those of `linux/inet_diag.h`,
//! `linux/unix_diag.h` and `struct tcp_info`.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{io, iter, thread};

use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const HEADER: usize = 16;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
const TIME_WAIT: u8 = 6;
const LISTEN: u8 = 10;
const INET_DIAG_INFO: u16 = 2;
/// The multicast groups that announce each TCP socket's end, for IPv4 and IPv6.
const TCP_DESTROY: u32 = 0b101;

/// A TCP socket.
#[derive(Clone, Copy, Debug)]
pub struct Tcp {
    /// Tells it from every other socket since the boot.
    pub cookie: u64,
    /// Zero before `accept` and after `close`.
    pub inode: u64,
    pub listens: bool,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The segments that carried data, both ways together.
    pub segments: u64,
    /// The bytes, both ways together.
    pub bytes: u64,
}

/// A connected Unix stream socket. The kernel does not count its traffic.
#[derive(Clone, Debug)]
pub struct Unix {
    pub inode: u64,
    pub peer: u64,
    /// An accepted socket has its listener's name. An abstract one starts with `@`.
    pub name: Option<String>,
    pub unread: u32,
}

/// The inode of a process's network namespace.
pub fn namespace_of(pid: u32) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{pid}/ns/net"))?.ino())
}

/// A `sock_diag` socket.
pub struct Diag(OwnedFd);

impl Diag {
    /// Opens one in a process's network namespace. Another than the caller's own takes `CAP_SYS_ADMIN`.
    pub fn open(pid: u32) -> io::Result<Self> {
        let here = || {
            net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))
        };
        if namespace_of(pid)? == fs::metadata("/proc/self/ns/net")?.ino() {
            return Ok(Self(here()?));
        }
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        let there =
            || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).and_then(|()| here());
        let opened =
            thread::scope(|scope| scope.spawn(there).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok(Self(opened?))
    }

    /// The TCP sockets that listen or are established. With a port, only those that are connected to it.
    pub fn tcp(&self, remote_port: Option<u16>) -> io::Result<Vec<Tcp>> {
        self.tcp_in(1 << ESTABLISHED | 1 << LISTEN, remote_port)
    }

    /// Every TCP socket that a process may hold.
    pub fn all_tcp(&self) -> io::Result<Vec<Tcp>> {
        self.tcp_in(!(1 << TIME_WAIT), None)
    }

    fn tcp_in(&self, states: u32, remote_port: Option<u16>) -> io::Result<Vec<Tcp>> {
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut request = [0; 56];
            request[..3].copy_from_slice(&[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1)]);
            request[4..8].copy_from_slice(&states.to_ne_bytes());
            request[10..12].copy_from_slice(&remote_port.unwrap_or(0).to_be_bytes());
            self.dump(&request, |body| sockets.extend(tcp(body)))?;
        }
        Ok(sockets)
    }

    /// The connected Unix stream sockets.
    pub fn unix(&self) -> io::Result<Vec<Unix>> {
        const NAME_PEER_AND_QUEUES: u32 = 0x15;
        let (mut request, mut sockets) = ([0; 24], Vec::new());
        request[0] = libc::AF_UNIX as u8;
        request[4..8].copy_from_slice(&(1_u32 << ESTABLISHED).to_ne_bytes());
        request[12..16].copy_from_slice(&NAME_PEER_AND_QUEUES.to_ne_bytes());
        self.dump(&request, |body| sockets.extend(unix(body))).map(|()| sockets)
    }

    fn dump(&self, request: &[u8], mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let (length, flags) = ((HEADER + request.len()) as u32, (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16);
        let parts =
            [&length.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], request];
        net::send(&self.0, &parts.concat(), SendFlags::empty())?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            let (length, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            for (kind, body) in messages(&buffer[..length]) {
                match (kind, field(body, 0).map_or(0, i32::from_ne_bytes)) {
                    (SOCK_DIAG_BY_FAMILY, _) => visit(body),
                    (_, error @ ..0) => return Err(io::Error::from_raw_os_error(-error)),
                    _ => return Ok(()),
                }
            }
        }
    }
}

/// The kernel's announcements of TCP sockets that have ended, with their final counts.
pub struct Closings {
    socket: OwnedFd,
    /// Whether some came too fast, and were dropped.
    pub overflowed: bool,
}

impl Closings {
    /// Subscribes to those of a process's network namespace.
    pub fn follow(pid: u32) -> io::Result<Self> {
        const BUFFER: usize = 16 << 20;
        let Diag(socket) = Diag::open(pid)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER))?;
        net::bind(&socket, &SocketAddrNetlink::new(0, TCP_DESTROY))?;
        Ok(Self { socket, overflowed: false })
    }

    /// Takes those that have come, up to a bound that keeps a flood from holding the caller.
    pub fn drain(&mut self, into: &mut Vec<Tcp>) {
        let mut buffer = [0; 2048];
        for _ in 0..20_000 {
            match net::recv(&self.socket, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => into.extend(messages(&buffer[..length]).filter_map(|(_, body)| tcp(body))),
                Err(Errno::NOBUFS) => self.overflowed = true,
                Err(_) => return,
            }
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

/// The type and body of each message in a datagram.
fn messages(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let length = word(rest, 0)? as usize;
        let message = (u16::from_ne_bytes(field(rest, 4)?), rest.get(HEADER..length)?);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

fn attribute(mut rest: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(rest, 0)?)).max(4);
        if field(rest, 2)? == kind.to_ne_bytes() {
            return rest.get(4..length);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

fn tcp(body: &[u8]) -> Option<Tcp> {
    let [family, state] = field(body, 0)?;
    let address = |port, ip| {
        let ip = match i32::from(family) {
            libc::AF_INET => IpAddr::from(field::<4>(body, ip)?),
            _ => IpAddr::from(field::<16>(body, ip)?).to_canonical(),
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes(field(body, port)?)))
    };
    let info = attribute(body.get(72..)?, INET_DIAG_INFO).unwrap_or_default();
    let (long, short) = (|at| field(info, at).map_or(0, u64::from_ne_bytes), |at| word(info, at).map_or(0, u64::from));
    Some(Tcp {
        cookie: u64::from_ne_bytes(field(body, 44)?),
        inode: word(body, 68)?.into(),
        listens: state == LISTEN,
        local: address(4, 8)?,
        remote: address(6, 24)?,
        segments: short(152) + short(156),
        bytes: long(120) + long(128),
    })
}

fn unix(body: &[u8]) -> Option<Unix> {
    const NAME: u16 = 0;
    const PEER: u16 = 2;
    const QUEUES: u16 = 4;
    let attributes = body.get(16..).filter(|_| i32::from(body[1]) == libc::SOCK_STREAM)?;
    let name = |name: &[u8]| {
        let text = String::from_utf8_lossy(name);
        let text = text.trim_end_matches('\0');
        text.strip_prefix('\0').map_or_else(|| text.to_owned(), |rest| format!("@{rest}"))
    };
    Some(Unix {
        inode: word(body, 4)?.into(),
        peer: word(attribute(attributes, PEER)?, 0)?.into(),
        name: attribute(attributes, NAME).map(name),
        unread: word(attribute(attributes, QUEUES)?, 0)?,
    })
}
