//! A far gateway that knows the secret still speaks only for its own host, and can end only its own link.

use tollfree_gateway::frame::{Frame, VERSION};
use tollfree_observe::Reason;
use tollfree_socket::gateway::mirror::{Update, signs};
use tollfree_socket::gateway::request::Progress;

use crate::scene::{Caller, Connection, Gateway, Peer, encode, eventually};

const BROKEN: Update = Update { flags: 0, signs: signs::BROKEN, head: 0, resent: 0, count: 0, grant: 0 };

/// Has the gateway probe a connection. Gives the probe's id.
fn probe(gateway: &Gateway, peer: &Peer, connection: &Connection) -> (Caller, u64) {
    let caller = gateway.attach(connection);
    peer.say(Frame::Offer(connection.ends));
    let Some(Frame::Probe(_, id)) = peer.hear() else { panic!("no probe has come") };
    (caller, id)
}

/// Lets the probe succeed.
fn confirm(peer: &Peer, connection: &Connection, caller: &mut Caller, id: u64) {
    peer.say(Frame::Probed(connection.ends, id, connection.far_progress()));
    assert_eq!(caller.answer(), None);
    assert_eq!(peer.hear(), Some(Frame::Start(connection.ends, id)));
}

/// Sends a message that must end the link, and lets the gateway make a new one.
#[track_caller]
fn assert_ends_link(gateway: &Gateway, peer: &Peer, message: Vec<u8>) {
    peer.send(message);
    assert_eq!(peer.hear(), None);
    peer.greet(gateway);
}

/// Sees that a circuit is untouched, and that its own peer can end it as the other has tried to.
#[track_caller]
fn assert_untouched(gateway: Gateway, peer: &Peer, id: u64) {
    let link = gateway.link(peer);
    assert_eq!((link.problem, link.carried, link.counts.resets, link.counts.bytes_in), (None, 1, 0, 0));
    assert_eq!(link.counts.resumed, 0);
    peer.say(Frame::Update(id, BROKEN, 0));
    eventually(|| (gateway.link(peer).counts.resets == 1).then_some(()));
    gateway.stop();
}

#[test]
fn a_peer_cannot_offer_confirm_feed_or_end_the_connection_of_another_host() {
    let (honest, other) = (Peer::new(2), Peer::new(3));
    let (gateway, connection) = (Gateway::with_peers(&[&honest, &other]), Connection::to(&honest));
    let (ends, (mut caller, id)) = (connection.ends, probe(&gateway, &honest, &connection));
    // The offer ends the link, which shows that the gateway has dealt with the frames before it.
    let then_offer = |frames: &[Vec<u8>]| [frames.concat(), encode(Frame::Offer(ends))].concat();
    assert_ends_link(
        &gateway,
        &other,
        then_offer(&[Frame::Probed(ends, id, connection.far_progress()), Frame::Withdraw(ends)].map(encode)),
    );
    assert_eq!([&honest, &other].map(|peer| gateway.link(peer).carried), [0, 0]);

    confirm(&honest, &connection, &mut caller, id);
    let feed = [encode(Frame::Update(id, Update::default(), 5)), b"wrong".to_vec()].concat();
    let [end, resume] = [Frame::Update(id, BROKEN, 0), Frame::Resume(ends, id, 0)].map(encode);
    assert_ends_link(&gateway, &other, then_offer(&[feed, end, resume]));
    assert_untouched(gateway, &honest, id);
}

#[test]
fn a_peer_whose_socket_has_other_counts_does_not_get_the_connection() {
    let peer = Peer::new(2);
    let (gateway, connection) = (Gateway::with_peers(&[&peer]), Connection::to(&peer));
    let (mut caller, id) = probe(&gateway, &peer, &connection);
    peer.say(Frame::Probed(connection.ends, id, Progress { arrived: 1000, ..connection.far_progress() }));
    assert_eq!((caller.answer(), gateway.link(&peer).carried), (Some(Reason::Unproven), 0));
    gateway.stop();
}

#[test]
fn malformed_frames_end_that_link_and_no_other() {
    let (honest, other) = (Peer::new(2), Peer::new(3));
    let (gateway, connection) = (Gateway::with_peers(&[&honest, &other]), Connection::to(&honest));
    let (mut caller, id) = probe(&gateway, &honest, &connection);
    confirm(&honest, &connection, &mut caller, id);
    let own = Connection::to(&other).ends;
    for message in [
        vec![0xff; 1000],
        encode(Frame::Offer(own))[..5].to_vec(),
        [encode(Frame::Update(id, Update::default(), u16::MAX)), b"too few".to_vec()].concat(),
        encode(Frame::Hello(VERSION, true)),
        // Only a leader says this.
        encode(Frame::Start(own, id)),
    ] {
        assert_ends_link(&gateway, &other, message);
    }
    assert_untouched(gateway, &honest, id);
}
