//! Two peers and the connection between them.

use std::fmt::Debug;
use std::fs;

use crate::peer::{Kind, Peer};
use crate::procfs::{self, Holdings};
use crate::support::{Address, Scratch, eventually, needs};

/// The end that connects, and that writes first.
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const BOTH: [usize; 2] = [CLIENT, SERVER];

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Tcp,
    Unix,
}

/// Runs a test with each case on each transport, unless it has to be skipped.
pub fn for_each<T: Copy + Debug>(cases: impl IntoIterator<Item = T>, test: impl Fn(Transport, T)) {
    if needs(&["python3"]) {
        for (transport, case) in pairs(cases, [Transport::Tcp, Transport::Unix]).map(|(case, on)| (on, case)) {
            println!("{transport:?}: {case:?}");
            test(transport, case);
        }
    }
}

/// Each of the first with each of the second.
pub fn pairs<A: Copy, B: Copy, const N: usize>(
    firsts: impl IntoIterator<Item = A>,
    seconds: [B; N],
) -> impl Iterator<Item = (A, B)> {
    firsts.into_iter().flat_map(move |first| seconds.map(|second| (first, second)))
}

pub struct Scene {
    pub ends: [Peer; 2],
    pub inodes: [u64; 2],
    pub files: Scratch,
    transport: Transport,
}

impl Scene {
    /// Peers that are only just started.
    pub fn starting(transport: Transport, kinds: [Kind; 2]) -> Self {
        let files = Scratch::new();
        let ends = BOTH.map(|end| Peer::start(kinds[end], files.path(&format!("ledger-{end}"))));
        Self { ends, inodes: [0; 2], files, transport }
    }

    /// Peers whose next calls will start the handshake.
    pub fn connected(transport: Transport, kinds: [Kind; 2]) -> Self {
        let mut scene = Self::starting(transport, kinds);
        scene.connect();
        scene
    }

    /// Peers that use both rings, with nothing unread.
    pub fn promoted(transport: Transport) -> Self {
        let mut scene = Self::connected(transport, [Kind::Launched; 2]);
        scene.promote();
        scene
    }

    /// The same, but one end has written this many bytes to its ring, and they are unread.
    pub fn with_unread_ring_bytes(transport: Transport, writer: usize, size: u64) -> Self {
        let mut scene = Self::promoted(transport);
        // On TCP, one write a second takes the kernel.
        eventually("a write takes the ring", || {
            scene.catch_up(1 - writer);
            let before = scene.ends[writer].counters().by_ring();
            scene.ends[writer].must(&format!("send {size}"));
            scene.ends[writer].counters().by_ring() == before + size
        });
        scene
    }

    /// Makes a new connection, and one round trip on it.
    pub fn connect(&mut self) {
        let path = self.files.path("socket");
        let address = match self.transport {
            Transport::Tcp => Address::ipv4(),
            Transport::Unix => Address::Unix(path.clone()),
        };
        self.ends.iter_mut().for_each(Peer::record_holdings);
        let [client, server] = &mut self.ends;
        server.must(&format!("listen {}", address.port_or_path()));
        let inodes = [client.ask(&format!("connect {}", address.port_or_path())), server.ask("accept")];
        self.inodes = inodes.map(|inode| inode.parse().expect(&inode));
        let _ = fs::remove_file(path);
        for end in BOTH {
            if self.ends[end].kind == Kind::Mock {
                let pose = self.pose_as(end);
                self.ends[end].must(&pose);
            }
        }
        self.converse(1);
    }

    /// The command that makes a mock act as one end.
    pub fn pose_as(&self, end: usize) -> String {
        format!("pose {} {}", self.inodes[end], self.inodes[1 - end])
    }

    /// One end, and the other.
    pub fn split(&mut self, end: usize) -> [&mut Peer; 2] {
        self.ends.get_disjoint_mut([end, 1 - end]).unwrap()
    }

    /// How many bytes were sent to this end and have not been read.
    pub fn unread(&self, end: usize) -> u64 {
        self.ends[1 - end].sent() - self.ends[end].received()
    }

    /// Has an end read all that was sent to it.
    #[track_caller]
    pub fn catch_up(&mut self, end: usize) {
        let unread = self.unread(end);
        self.ends[end].must(&format!("receive {unread}"));
    }

    /// Makes checked round trips, after whatever is unread.
    #[track_caller]
    pub fn converse(&mut self, rounds: usize) {
        self.catch_up(CLIENT);
        self.catch_up(SERVER);
        let [client, server] = &mut self.ends;
        server.process.tell(&format!("pong {rounds}"));
        client.must(&format!("ping {rounds}"));
        assert_eq!(server.outcome(), "ok");
    }

    /// The stream works both ways, also for a reader that sleeps.
    #[track_caller]
    pub fn assert_carries_on(&mut self) {
        self.converse(20);
        for end in BOTH {
            let [reader, writer] = self.split(end);
            reader.block_in("receive");
            writer.must("send");
            assert_eq!(reader.outcome(), "ok");
        }
    }

    /// Converses until the rings carry a whole round trip.
    #[track_caller]
    pub fn promote(&mut self) {
        let by_kernel = |peer: &Peer| peer.counters().total(|counts| counts.kernel_in + counts.kernel_out);
        // A handshake that has failed several times pauses for up to some thousands of calls.
        for rounds in [4, 16, 256, 4096] {
            self.converse(rounds);
            let before = self.ends.each_ref().map(by_kernel);
            self.converse(1);
            if self.ends.each_ref().map(by_kernel) == before {
                return self.ends.iter().for_each(|peer| peer.counters().assert_promoted());
            }
        }
        panic!("never promoted: {:?}", self.ends.each_ref().map(Peer::counters));
    }

    /// Has the peers that still live close the connection, and checks that nothing of it remains.
    #[track_caller]
    pub fn assert_nothing_is_left(&mut self) {
        for peer in self.ends.iter_mut().filter(|peer| !peer.process.has_ended()) {
            if peer.kind == Kind::Mock {
                peer.kill();
            } else {
                peer.must("close");
                assert_eq!(Holdings::of(peer.pid()), peer.at_first);
            }
        }
        eventually("no relay is left", || procfs::relays(self.files.root()).is_empty());
        // A handshake socket that was never accepted is left to the kernel's collector, which runs a little later.
        eventually("the handshake name is gone", || !procfs::is_name_taken(self.inodes));
    }
}
