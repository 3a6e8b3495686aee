//! Hand-overs: how unread bytes reach a program that cannot read a ring, and what becomes of them if the relay fails.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use tollfree_observe::Reason;

use crate::peer::source;
use crate::procfs;
use crate::scene::{CLIENT, SERVER, Scene, Transport, for_each};
use crate::support::{Scratch, eventually, needs, needs_root, plain, run};

const UNREAD: u64 = 5000;

/// The static program, unless the test has to be skipped.
fn build_holder(files: &Scratch) -> Option<PathBuf> {
    let holder = files.path("holder");
    needs(&["cc"]).then(|| run(plain("cc").args(["-static", "-Wall", "-o"]).arg(&holder).arg(source("holder.c"))))?;
    // Set-group-ID, so that it is never launched.
    fs::set_permissions(&holder, Permissions::from_mode(0o2755)).unwrap();
    Some(holder)
}

/// The server executes `holder.c` while bytes of the client's are unread in the ring, and that new holder echoes them.
struct Handover {
    scene: Scene,
    /// Whether the holder has the very socket, with its addresses.
    same_socket: bool,
    /// The bytes that the client gave to the kernel meanwhile.
    resent: u64,
}

impl Handover {
    fn new(transport: Transport, holder: &Path, client_waits: bool) -> Self {
        let mut scene = Scene::with_unread_ring_bytes(transport, CLIENT, UNREAD);
        let [client, server] = &mut scene.ends;
        let (socket, before, receive) = (server.ask("describe"), client.counters(), format!("receive {UNREAD}"));
        if client_waits {
            client.block_in(&receive);
        }
        let same_socket = server.ask(&format!("become {}", holder.display())) == socket;
        assert_eq!(if client_waits { client.outcome() } else { client.ask(&receive) }, "ok");
        let [before, after] = [before, client.counters()].map(|counters| counters.total(|counts| counts.kernel_out));
        client.must("ping 50");
        client.assert_reason(Reason::PeerLeft);
        Self { scene, same_socket, resent: after - before }
    }

    fn relays(&self) -> usize {
        procfs::relays(self.scene.files.root()).len()
    }
}

#[test]
fn a_peer_that_is_waiting_resends_the_unread_bytes() {
    let files = Scratch::new();
    for_each(&build_holder(&files), |transport, holder| {
        // The reader waits only a moment, and on a busy machine the writer may not run in it.
        let mut attempts = (0..20).map(|_| Handover::new(transport, holder, true));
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
    HolderIsKilled,
    BothAreKilled,
}

#[test]
fn a_relay_stands_in_for_an_idle_peer_until_the_connection_ends() {
    use Ending::{BothAreKilled, ClientCloses, ClientIsKilled, HolderIsKilled};
    let files = Scratch::new();
    let Some(holder) = build_holder(&files) else { return };
    for_each([ClientCloses, ClientIsKilled, HolderIsKilled, BothAreKilled], |transport, ending| {
        let mut handover = Handover::new(transport, &holder, false);
        assert_eq!((handover.resent, handover.same_socket, handover.relays()), (0, false, 1));
        let [client, holder] = &mut handover.scene.ends;
        match ending {
            ClientCloses => client.must("close"),
            ClientIsKilled => client.kill(),
            HolderIsKilled => {
                holder.kill();
                assert_eq!(client.ask("drain"), "end");
            }
            BothAreKilled => [holder, client].iter().for_each(|peer| peer.kill()),
        }
        eventually("the holder ends", || handover.scene.ends[SERVER].process.has_ended());
        handover.scene.assert_nothing_is_left();
    });
}

#[test]
fn a_relay_that_is_killed_resets_both_sides() {
    for_each([false, true], |transport, after_writes| {
        let mut scene = relayed(transport);
        if after_writes {
            scene.converse(3);
        }
        let [relay] = procfs::relays(scene.files.root())[..] else { panic!("there is not one relay") };
        let signal = |signal| kill_process(Pid::from_raw(relay as i32).unwrap(), signal).unwrap();
        signal(Signal::STOP);
        eventually("the relay has stopped", || procfs::state(relay) == 'T');
        // What only the server writes is lost with nothing unread on the client's side to make the kernel say so.
        scene.ends[SERVER].must("send");
        signal(Signal::KILL);
        assert_eq!(scene.ends.each_mut().map(|peer| peer.ask("drain")), ["ECONNRESET"; 2]);
    });
}

#[test]
fn an_idle_relay_that_is_killed_is_no_end_of_stream() {
    for_each([0, 3], |transport, rounds| {
        let mut scene = relayed(transport);
        scene.converse(rounds);
        let [relay] = procfs::relays(scene.files.root())[..] else { panic!("there is not one relay") };
        kill_process(Pid::from_raw(relay as i32).unwrap(), Signal::KILL).unwrap();
        assert_eq!(scene.ends.each_mut().map(|peer| peer.ask("drain")), ["ECONNRESET"; 2]);
    });
}

/// The server has handed its socket over with bytes unread, and a relay carries it.
fn relayed(transport: Transport) -> Scene {
    let mut scene = Scene::with_unread_ring_bytes(transport, CLIENT, UNREAD);
    scene.ends[SERVER].must("hand_over");
    scene
}

#[test]
fn a_relay_needs_no_loopback_interface() {
    if needs(&["python3"]) && needs_root() {
        let mut scene = Scene::with_unread_ring_bytes(Transport::Tcp, CLIENT, UNREAD);
        scene.ends[SERVER].must("unshare_network");
        scene.ends[SERVER].must("hand_over");
        scene.assert_carries_on();
    }
}

#[test]
fn a_relay_that_cannot_be_set_up_leaves_the_bytes_readable() {
    if needs(&["python3"]) {
        let mut scene = Scene::with_unread_ring_bytes(Transport::Tcp, CLIENT, UNREAD);
        scene.ends[SERVER].must("starve_for_good AS");
        assert_eq!(scene.ends[SERVER].ask("hand_over"), "ENOMEM");
        scene.assert_carries_on();
    }
}
