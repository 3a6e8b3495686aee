//! Which way unread bytes take to a program that cannot read a ring, and what becomes of bytes that went round it.

use std::path::{Path, PathBuf};

use tollfree_observe::Reason;

use crate::peer::source;
use crate::procfs;
use crate::scene::{BOTH, SERVER, Scene, Transport, for_each, pairs};
use crate::support::{Scratch, eventually, needs, plain, run};

const UNREAD: u64 = 5000;

/// The static program, unless the test has to be skipped.
fn build_heir(files: &Scratch) -> Option<PathBuf> {
    let heir = files.path("heir");
    needs(&["cc"]).then(|| run(plain("cc").args(["-static", "-Wall", "-o"]).arg(&heir).arg(source("heir.c"))))?;
    Some(heir)
}

/// The server becomes the heir, with bytes of the client's unread in the ring, and the heir echoes them.
struct Handover {
    scene: Scene,
    /// Whether the heir has the very socket, with its addresses.
    same_socket: bool,
    /// The bytes that the client gave to the kernel meanwhile.
    resent: u64,
}

impl Handover {
    fn new(transport: Transport, heir: &Path, client_waits: bool) -> Self {
        let mut scene = Scene::promoted(transport);
        let [client, server] = &mut scene.ends;
        let (socket, before, receive) = (server.ask("describe"), client.counters(), format!("receive {UNREAD}"));
        client.must(&format!("send {UNREAD}"));
        assert_eq!(client.counters().by_ring(), before.by_ring() + UNREAD);
        if client_waits {
            client.block_in(&receive);
        }
        let same_socket = server.ask(&format!("become {}", heir.display())) == socket;
        assert_eq!(if client_waits { client.outcome() } else { client.ask(&receive) }, "ok");
        let [before, after] = [before, client.counters()].map(|counters| counters.total(|counts| counts.kernel_out));
        client.must("ping 50");
        client.assert_reason(Reason::PeerLeft);
        Self { scene, same_socket, resent: after - before }
    }

    fn relays(&self) -> usize {
        procfs::relays(self.scene.files.root())
    }
}

#[test]
fn a_peer_that_is_waiting_resends_the_unread_bytes() {
    let files = Scratch::new();
    for_each(&build_heir(&files), |transport, heir| {
        // The reader waits only a moment, and on a busy machine the writer may not run in it.
        let mut attempts = (0..20).map(|_| Handover::new(transport, heir, true));
        let mut handover = attempts.find(|handover| handover.resent > 0).expect("nothing was ever resent");
        assert_eq!((handover.resent, handover.same_socket, handover.relays()), (UNREAD, true, 0));
        handover.scene.ends[SERVER].kill();
        handover.scene.assert_nothing_is_left();
    });
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    ClientCloses,
    ClientIsKilled,
    HeirIsKilled,
    BothAreKilled,
}

#[test]
fn a_relay_stands_in_for_an_idle_peer_until_the_connection_ends() {
    use Ending::{BothAreKilled, ClientCloses, ClientIsKilled, HeirIsKilled};
    let files = Scratch::new();
    let Some(heir) = build_heir(&files) else { return };
    for_each([ClientCloses, ClientIsKilled, HeirIsKilled, BothAreKilled], |transport, ending| {
        let mut handover = Handover::new(transport, &heir, false);
        assert_eq!((handover.resent, handover.same_socket, handover.relays()), (0, false, 1));
        let [client, heir] = &mut handover.scene.ends;
        match ending {
            ClientCloses => client.must("close"),
            ClientIsKilled => client.kill(),
            HeirIsKilled => {
                heir.kill();
                assert_eq!(client.ask("drain"), "end");
            }
            BothAreKilled => [heir, client].iter().for_each(|peer| peer.kill()),
        }
        eventually("the heir ends", || handover.scene.ends[SERVER].process.has_ended());
        handover.scene.assert_nothing_is_left();
    });
}

#[test]
fn a_raw_write_on_a_promoted_socket_resets_both_ends() {
    for_each(pairs(BOTH, [false, true]), |transport, (end, epoll)| {
        let mut scene = Scene::promoted(transport);
        let [writer, reader] = scene.split(end);
        if epoll {
            reader.must("use_epoll");
        }
        reader.block_in("drain");
        writer.must("send_raw");
        assert_eq!([reader.outcome(), writer.ask("drain")], ["ECONNRESET"; 2]);
        reader.assert_reason(Reason::Bypassed);
        scene.assert_nothing_is_left();
    });
}
