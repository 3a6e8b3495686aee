//! Asks the kernel about the queues of one TCP socket in this network namespace, whoever owns it. See sock_diag(7).

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
const INET_DIAG_INFO: u16 = 2;

/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const MESSAGE: usize = 72;
/// Offsets in `inet_diag_msg` and in `tcp_info`.
const IDIAG_STATE: usize = 1;
const IDIAG_RQUEUE: usize = 56;
const IDIAG_WQUEUE: usize = 60;
const TCPI_BYTES_ACKED: usize = 120;

pub struct Queues {
    /// Bytes that have arrived, and that the socket's owner has not read.
    pub unread: u32,
    /// Bytes that its owner has written, and that the far end has not acknowledged.
    pub unacknowledged: u32,
    pub acknowledged: u64,
}

/// `None` if no socket here has these two ends, or if the kernel cannot be asked.
pub fn queues(local: SocketAddr, remote: SocketAddr) -> Option<Queues> {
    let diag = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG));
    let (diag, mut reply) = (diag.ok()?, [0; 1024]);
    send(&diag, &request(local, remote), SendFlags::empty()).ok()?;
    // The kernel answers inside the `send`.
    let (len, _) = recv(&diag, &mut reply, RecvFlags::DONTWAIT).ok()?;
    let message = reply.get(HEADER..len)?;
    // Where there is no such connection, the lookup finds a listener on that port instead.
    if u16::from_ne_bytes(field(&reply, 4)?) != SOCK_DIAG_BY_FAMILY || *message.get(IDIAG_STATE)? == TCP_LISTEN {
        return None;
    }
    let info = attribute(message.get(MESSAGE..)?, INET_DIAG_INFO)?;
    Some(Queues {
        unread: u32::from_ne_bytes(field(message, IDIAG_RQUEUE)?),
        unacknowledged: u32::from_ne_bytes(field(message, IDIAG_WQUEUE)?),
        acknowledged: u64::from_ne_bytes(field(info, TCPI_BYTES_ACKED)?),
    })
}

fn request(local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, interface) = match local {
        SocketAddr::V4(_) => (AddressFamily::INET, 0),
        SocketAddr::V6(local) => (AddressFamily::INET6, local.scope_id()),
    };
    let (sequence_and_sender, every_state, any_cookie) = ([0; 8], [0xff; 4], [0xff; 8]);
    [
        &((HEADER + REQUEST) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &sequence_and_sender,
        &[family.as_raw() as u8, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0],
        &every_state,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &octets(local),
        &octets(remote),
        &interface.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}

/// The value of the first netlink attribute of this kind.
fn attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..len)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == kind {
            return Some(value);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
