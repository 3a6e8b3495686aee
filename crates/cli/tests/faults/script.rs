//! Sequences of single calls that end at each step of the handshake, with proof that they got there.

use crate::peer::Kind;
use crate::procfs;
use crate::scene::{CLIENT, SERVER, Scene, Transport};

use Proof::{Listening, Mapped, Ring, Unmapped};

/// What must be true of an end after its move.
#[derive(Clone, Copy, Debug)]
enum Proof {
    /// The end has the handshake name, and no memory yet.
    Listening,
    Unmapped,
    /// The end has the memory, and no ring has carried a byte for it.
    Mapped,
    /// Rings have carried so many bytes for it.
    Ring(u64),
}

type Move = (usize, &'static str, Proof);

const HANDSHAKE: &[Move] = &[
    (CLIENT, "send", Listening),
    (SERVER, "receive", Mapped), // The server connects to that name, and offers the memory.
    (SERVER, "send", Mapped),
    (CLIENT, "receive", Mapped), // The client accepts.
    (CLIENT, "send", Mapped),
    (SERVER, "receive", Mapped), // The server finds the answer.
    (SERVER, "send", Mapped),
    (CLIENT, "receive", Mapped), // The client invites the server to its ring.
    (CLIENT, "send", Mapped),
    (SERVER, "receive", Mapped), // The server invites the client.
    (SERVER, "send", Ring(100)),
    (CLIENT, "receive", Ring(100)),
    (CLIENT, "send", Ring(200)),
    (SERVER, "receive", Ring(200)),
];

/// tollfree connects and offers within one wrapped call. The mock can halt between the two.
const MOCK_CONNECTS: &[Move] = &[
    (CLIENT, "send", Listening),
    (SERVER, "connect_handshake", Unmapped),
    (CLIENT, "send", Unmapped), // The client accepts, and finds no hello.
    (SERVER, "offer", Unmapped),
    (CLIENT, "send", Unmapped), // The client backs off after that failure.
    (CLIENT, "send", Mapped),
];

/// Likewise between accepting and reading the hello.
const MOCK_LISTENS: &[Move] = &[
    (SERVER, "listen_for_handshake", Listening),
    (CLIENT, "send", Mapped),
    (SERVER, "accept_handshake", Unmapped),
    (SERVER, "receive", Unmapped),
];

/// Two kinds of peer, and how far they get.
#[derive(Clone, Copy, Debug)]
pub struct Script {
    kinds: [Kind; 2],
    moves: &'static [Move],
}

impl Script {
    /// The first moves of the handshake between two launched peers.
    pub fn handshake(moves: usize) -> Self {
        Self { kinds: [Kind::Launched; 2], moves: &HANDSHAKE[..moves] }
    }

    /// One script for each step of the handshake between two peers of a kind.
    pub fn each_step(kind: Kind) -> impl Iterator<Item = Self> {
        (0..=HANDSHAKE.len()).map(move |moves| Self { kinds: [kind; 2], ..Self::handshake(moves) })
    }

    /// One script for each step of a handshake in which the server is a mock.
    pub fn each_step_with_a_mock() -> impl Iterator<Item = Self> {
        let steps = |moves: &'static [Move]| (1..=moves.len()).map(|count| &moves[..count]);
        steps(MOCK_CONNECTS).chain(steps(MOCK_LISTENS)).map(|moves| Self { kinds: [Kind::Launched, Kind::Mock], moves })
    }

    pub fn play(self, transport: Transport) -> Scene {
        let mut scene = Scene::connected(transport, self.kinds);
        for &(end, command, proof) in self.moves {
            let peer = &mut scene.ends[end];
            peer.must(command);
            let (mapped, by_ring) = (procfs::maps_a_ring(peer.pid()), peer.counters().by_ring());
            let proved = match proof {
                Listening => !mapped && procfs::is_name_taken(scene.inodes),
                Unmapped => !mapped,
                Mapped => mapped && by_ring == 0,
                Ring(bytes) => by_ring == bytes,
            };
            assert!(proved || peer.kind == Kind::Plain, "not {proof:?} after {command}: {:?}", peer.counters());
        }
        scene
    }
}
