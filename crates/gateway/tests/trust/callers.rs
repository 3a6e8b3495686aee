//! A local process can attach only a connection that it holds.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use rustix::fs::{MemfdFlags, memfd_create};
use tollfree_gateway::frame::Frame;
use tollfree_observe::Reason;
use tollfree_socket::gateway::request::Purpose;

use crate::scene::{Connection, Gateway, Peer, token};

#[test]
fn nothing_but_the_token_of_the_socket_itself_gets_its_connection() {
    let peer = Peer::new(2);
    let (gateway, wanted, own) = (Gateway::with_peers(&[&peer]), Connection::to(&peer), Connection::to(&peer));
    peer.say(Frame::Offer(wanted.ends));

    // A file that has the name by which /proc shows the socket.
    let folder = tempfile::TempDir::new().unwrap();
    let name = folder.path().join(std::fs::read_link(format!("/proc/self/fd/{}", wanted.near.as_raw_fd())).unwrap());
    symlink("/dev/null", &name).unwrap();
    let namesake =
        rustix::fs::open(&name, rustix::fs::OFlags::PATH | rustix::fs::OFlags::NOFOLLOW, rustix::fs::Mode::empty());
    let channel = memfd_create("tollfree-ring", MemfdFlags::ALLOW_SEALING).unwrap();
    for wrong in [token(&own.near), token(&wanted.far), File::from(namesake.unwrap())] {
        let proof = [wrong.as_raw_fd(), channel.as_raw_fd()];
        for (purpose, count) in [(Purpose::Attach, 0), (Purpose::Attach, 1), (Purpose::Resume, 2)] {
            assert_eq!(gateway.call(purpose, wanted.ends, &proof[..count]).answer(), Some(Reason::Credentials));
        }
    }
    let link = gateway.link(&peer);
    assert_eq!((link.waiting, link.carried), (0, 0));

    let _holder = gateway.attach(&wanted);
    assert!(matches!(peer.hear(), Some(Frame::Probe(ends, _)) if ends == wanted.ends));
    gateway.stop();
}
