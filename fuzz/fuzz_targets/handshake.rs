//! The first message of each handshake, with any bytes and any files.
//!
//! Only a sound one may be taken, a sound one must be, and no descriptor may be left behind.

#![no_main]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use arbitrary::Arbitrary;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tollfree_fuzz::{Party, Transport, leaves_no_descriptor};
use tollfree_rma_protocol::link::Link;
use tollfree_rma_protocol::offer::{self, Offer};
use tollfree_shm::channel::FILE_SIZE;
use tollfree_socket::Guard;
use tollfree_socket::handshake::VERSION;
use tollfree_sys::{Kernel, Linux};

#[derive(Debug, Arbitrary)]
enum Handshake {
    Socket(Transport),
    Export,
}

/// How a message differs from the right one.
#[derive(Debug, Arbitrary)]
struct Forgery {
    flips: Vec<(u8, u8)>,
    length: Option<u8>,
    files: [Option<File>; 5],
}

#[derive(Clone, Copy, Debug, PartialEq, Arbitrary)]
enum File {
    Sound,
    Memory { seals: u8, excess: i16 },
    Pipe,
    Socket,
}

impl File {
    const FIXED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

    fn make(self) -> OwnedFd {
        match self {
            Self::Sound => Self::Memory { seals: Self::FIXED.bits() as u8, excess: 0 }.make(),
            Self::Memory { seals, excess } => {
                let file = fs::memfd_create("forged", MemfdFlags::ALLOW_SEALING).unwrap();
                fs::ftruncate(&file, FILE_SIZE.wrapping_add_signed(excess.into()) as u64).unwrap();
                fs::fcntl_add_seals(&file, SealFlags::from_bits_retain(u32::from(seals) % 32)).unwrap();
                file
            }
            Self::Pipe => std::io::pipe().unwrap().0.into(),
            Self::Socket => UnixStream::pair().unwrap().0.into(),
        }
    }

    /// Whether it is as long as a connection's memory and a link's, writable, and sure to stay so.
    fn is_sound(self) -> bool {
        let Self::Memory { seals, excess } = self else { return self == Self::Sound };
        excess == 0 && (u32::from(seals) % 32) & !SealFlags::SEAL.bits() == Self::FIXED.bits()
    }
}

impl Forgery {
    /// Sends the changed message and returns it.
    fn send(&self, socket: &UnixStream, right: &[u8]) -> Vec<u8> {
        let mut bytes = right.to_vec();
        self.flips.iter().for_each(|&(place, bits)| bytes[usize::from(place) % right.len()] ^= bits);
        bytes.resize(self.length.map_or(right.len(), usize::from), 0);
        let files: Vec<_> = self.files().map(File::make).collect();
        let files: Vec<_> = files.iter().map(OwnedFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::empty()).unwrap();
        bytes
    }

    fn files(&self) -> impl Iterator<Item = File> {
        self.files.into_iter().flatten()
    }
}

/// Calls an end of a mapped socket that is listening for its peer.
fn call_socket(transport: Transport, forgery: &Forgery) {
    let [mut listening, mut plain] = Party::pair(transport);
    plain.lock().connection().demote(tollfree_observe::Reason::Closing);
    while !listening.has_begun() {
        listening.greet(&mut plain);
    }
    let [to, from] = [&listening, &plain].map(|party| Linux.inode(party.socket.as_raw_fd()) as u32);
    let name = SocketAddr::from_abstract_name(format!("tollfree/{}/{}", to.min(from), to.max(from))).unwrap();
    let caller = UnixStream::connect_addr(&name).unwrap();
    // The last four words are the doorbell's key and the caller's name for itself, which may be anything.
    let [version, from, to, any] = [VERSION, from, to, 0].map(u32::to_ne_bytes);
    let hello = [*b"toll", *b"free", version, from, to, any, any, any, any];
    let sent = forgery.send(&caller, hello.as_flattened());

    // Whatever came, the connection carries on.
    for _ in 0..4 {
        listening.greet(&mut plain);
        plain.greet(&mut listening);
    }
    let is_sound = sent.len() >= size_of_val(&hello)
        && sent.starts_with(hello[..5].as_flattened())
        && forgery.files().next().is_some_and(File::is_sound);
    assert_eq!(listening.has_rings(), is_sound);
}

/// Answers an importer, or an RPC client.
fn answer_importer(forgery: &Forgery) {
    let (exporter, importer) = UnixStream::pair().unwrap();
    let right = [u64::from_le_bytes(*b"tollfree"), offer::VERSION, 0, 0, 0, 0].map(u64::to_le_bytes);
    let right = right.as_flattened();
    let sent = forgery.send(&exporter, right);
    let Ok((_, files)) = Offer::receive(importer.as_fd()) else { return assert_ne!(sent, right) };
    assert!(sent.len() >= right.len() && sent[..16] == right[..16]);
    if let [Some(memory), Some(socket), ..] = files {
        let is_sound = matches!(Vec::from_iter(forgery.files())[..], [memory, File::Socket, ..] if memory.is_sound());
        assert_eq!(Link::open(memory.as_fd(), socket).is_ok(), is_sound);
    }
}

libfuzzer_sys::fuzz_target!(init: drop(Party::pair(Transport::Tcp)), |input: (Handshake, Forgery)| {
    leaves_no_descriptor(|| match input.0 {
        Handshake::Socket(transport) => call_socket(transport, &input.1),
        Handshake::Export => answer_importer(&input.1),
    });
});
