//! Turning reads and writes into the segments of TCP streams.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::PacketBuilder;
use tollfree_observe::tap::{Header, NAME};
use tollfree_socket::settings::{Listener, Settings};

use super::pcapng;
use crate::text::printable;

/// The most payload in one packet.
const SEGMENT: usize = 32 << 10;
/// A Unix socket appears as a connection to this address, from one of its own in 127.128.0.0/9.
const UNIX_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)), 1);
const UNIX_CLIENT_PORT: u16 = 40_000;

/// A socket's own address and its peer's.
type Route = [SocketAddr; 2];

/// What is known of a socket in one process.
struct Socket {
    /// `None` if it is left out.
    route: Option<Route>,
    /// Where the last read and the last write ended, by the process's count.
    positions: [Option<u64>; 2],
    /// For its first packet.
    remark: Option<String>,
}

pub struct Streams<'a, W> {
    output: W,
    filter: Settings<'a>,
    /// By pid, and then by inode.
    sockets: HashMap<u32, HashMap<u64, Socket>>,
    /// The next sequence numbers, for reads and for writes.
    sequences: HashMap<Route, [u32; 2]>,
    pub captured: u64,
    /// The bytes that lay between two records of a connection.
    pub missing: u64,
}

impl<'a, W: Write> Streams<'a, W> {
    pub fn new(mut output: W, filter: Settings<'a>) -> io::Result<Self> {
        pcapng::begin(&mut output)?;
        Ok(Self { output, filter, sockets: HashMap::new(), sequences: HashMap::new(), captured: 0, missing: 0 })
    }

    /// How many connections have been captured.
    pub fn count(&self) -> usize {
        self.sequences.len()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    /// Call this when a process has ended.
    pub fn forget(&mut self, pid: u32) {
        self.sockets.remove(&pid);
    }

    pub fn add(&mut self, pid: u32, header: &Header, payload: &[u8]) -> io::Result<()> {
        let meet = || {
            let (route, remark) = route(header, &self.filter).unzip();
            // If both ends are tapped, each byte comes twice. The end that was met first speaks for the connection.
            let route = route.filter(|&[own, peer]| own == peer || !self.sequences.contains_key(&[peer, own]));
            Socket { route, positions: [None; 2], remark: remark.flatten() }
        };
        let socket = self.sockets.entry(pid).or_default().entry(header.inode).or_insert_with(meet);
        // A record with no bytes has no packet to remark on a gap, so it leaves that to the next.
        let (Some(route), way, 1..) = (socket.route, usize::from(header.is_write), header.size) else { return Ok(()) };
        let gap = socket.positions[way].zip(header.position).map_or(0, |(expected, at)| at.saturating_sub(expected));
        socket.positions[way] = header.position.map(|at| at.saturating_add(header.size));
        let sequences = self.sequences.entry(route).or_insert([1; 2]);
        // A longer jump would look like one backwards.
        sequences[way] = sequences[way].wrapping_add(gap.min(1 << 30) as u32);
        (self.captured, self.missing) = (self.captured + header.size, self.missing.saturating_add(gap));
        let mut remark =
            if gap > 0 { Some(format!("tollfree: {gap} bytes are missing before this")) } else { socket.remark.take() };
        let (from, to) = (route[1 - way], route[way]);
        for segment in payload.chunks(SEGMENT) {
            let network = match (from.ip(), to.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
                (from, to) => PacketBuilder::ipv6(as_ipv6(from), as_ipv6(to), 64),
            };
            let builder = network.tcp(from.port(), to.port(), sequences[way], u16::MAX).ack(sequences[1 - way]).psh();
            let mut packet = Vec::with_capacity(builder.size(segment.len()));
            builder.write(&mut packet, segment).map_err(io::Error::other)?;
            pcapng::packet(&mut self.output, header.time, &packet, remark.take().as_deref())?;
            sequences[way] = sequences[way].wrapping_add(segment.len() as u32);
        }
        Ok(())
    }
}

fn as_ipv6(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// The addresses to show for a socket, and a remark on them, unless the filter leaves it out.
fn route(header: &Header, filter: &Settings<'_>) -> Option<(Route, Option<String>)> {
    let names = header.names.each_ref().map(parse_name);
    if !names.iter().any(|&name| filter.allows(name)) {
        return None;
    }
    let client =
        SocketAddr::new(Ipv4Addr::from_bits(0x7f80_0000 | header.inode as u32 & 0x7f_ffff).into(), UNIX_CLIENT_PORT);
    let remark = |name| match name {
        Listener::Path(path) => format!("Unix socket {}", printable(&String::from_utf8_lossy(path))),
        Listener::Abstract(name) => format!("Unix socket @{}", printable(&String::from_utf8_lossy(name))),
        _ => "Unix socket pair".into(),
    };
    Some(match names {
        [Listener::Tcp(own), Listener::Tcp(peer)] => ([own, peer], None),
        [Listener::Tcp(own), _] => {
            ([own, client], Some("tollfree: it was reset, so the peer's address is made up".into()))
        }
        [Listener::Unnamed, peer] => ([client, UNIX_SERVER], Some(remark(peer))),
        [own, _] => ([UNIX_SERVER, client], Some(remark(own))),
    })
}

/// Reads a `sockaddr_in`, a `sockaddr_in6` or a `sockaddr_un`.
fn parse_name(name: &[u8; NAME]) -> Listener<'_> {
    let (family, port) = (u16::from_ne_bytes([name[0], name[1]]), u16::from_be_bytes([name[2], name[3]]));
    let tcp = |ip: IpAddr| Listener::Tcp(SocketAddr::new(ip.to_canonical(), port));
    let path = &name[2..name.iter().rposition(|&byte| byte != 0).map_or(2, |last| (last + 1).max(2))];
    match (i32::from(family), path) {
        (libc::AF_INET, _) => tcp(std::array::from_fn::<_, 4, _>(|at| name[4 + at]).into()),
        (libc::AF_INET6, _) => tcp(std::array::from_fn::<_, 16, _>(|at| name[8 + at]).into()),
        (_, []) => Listener::Unnamed,
        (_, [0, rest @ ..]) => Listener::Abstract(rest),
        (_, path) => Listener::Path(path),
    }
}
