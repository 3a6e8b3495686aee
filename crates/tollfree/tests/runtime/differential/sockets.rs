//! Scripts for sockets.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use super::api::*;
use crate::differential::Account;
use crate::support::{SHORT_WAIT, pattern, pause, read_byte};

fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

fn close_on_exec(socket: impl std::os::fd::AsFd) -> io::Result<(rustix::io::FdFlags, rustix::fs::OFlags)> {
    Ok((rustix::io::fcntl_getfd(&socket)?, rustix::fs::fcntl_getfl(&socket)?))
}

pub fn tcp_conversation(account: &mut Account) {
    for host in ["127.0.0.1", "::1"] {
        // Not every machine has IPv6.
        let Ok(listener) = TcpListener::bind((host, 0)) else { continue };
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut far, peer) = listener.accept().unwrap();
        account.note(near.local_addr().map(|address| (address == peer, address.ip())));
        account.note(close_on_exec(&near));
        account.note(close_on_exec(&far));
        account.note(near.set_nodelay(true).and_then(|()| near.nodelay()));
        account.note(near.write(&[]));
        account.note(near.write_vectored(&[]));
        account.note(far.read_vectored(&mut []));
        account.note(near.write_vectored(&[IoSlice::new(b"ab"), IoSlice::new(b""), IoSlice::new(b"cdefg")]));
        let (mut head, mut tail) = ([0; 3], [0; 2]);
        account.note(far.peek(&mut head).map(|count| (count, head)));
        account.note(far.read(&mut []));
        account.note(far.read_vectored(&mut [IoSliceMut::new(&mut tail), IoSliceMut::new(&mut head)]));
        account.note(far.try_clone().and_then(read_byte).map(|next| (tail, head, next)));
        account.note(near.write_vectored(&vec![IoSlice::new(b"x"); 2000]));
        account.note(near.take_error().map(|error| error.is_some()));
    }
}

pub fn tcp_endings(account: &mut Account) {
    let (mut near, mut far) = pair();
    account.note(near.write_all(b"last").and_then(|()| near.shutdown(Shutdown::Write)));
    account.note(io::read_to_string(&far));
    account.note(far.read(&mut [0]));
    account.note(near.write(b"more"));
    account.note(far.write_all(b"reply").and_then(|()| read_byte(&near)));
    // Closing with bytes unread resets the connection.
    let (mut near, far) = pair();
    account.note(near.write(b"unread").and_then(|_| far.peek(&mut [0])));
    drop(far);
    account.note(near.read(&mut [0]));
    account.note(near.write(b"more"));
    // A shutdown wakes those who wait.
    let (near, _far) = pair();
    let clone = near.try_clone().unwrap();
    let reader = beside(move || read_byte(clone));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let clone = listener.try_clone().unwrap();
    let acceptor = beside(move || clone.accept().map(drop));
    pause();
    account.note(near.shutdown(Shutdown::Both).and_then(|()| reader()));
    rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).unwrap();
    account.note(acceptor());
}

pub fn tcp_failures(account: &mut Account) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let open = listener.local_addr().unwrap();
    account.note(TcpListener::bind(open).map(drop));
    // The port of a connection's calling end is taken, and nobody listens on it.
    let (caller, _callee) = pair();
    let closed = caller.local_addr().unwrap();
    account.note(TcpStream::connect(closed).map(drop));
    account.note(TcpStream::connect_timeout(&closed, Duration::from_secs(60)).map(drop));
    account.note(TcpStream::connect(&[closed, open][..]).map(drop));
    account.note(TcpStream::connect(&[] as &[SocketAddr]).map(drop));
    account.note(TcpStream::connect_timeout(&open, Duration::ZERO).map(drop));
    rustix::net::listen(&listener, 0).unwrap();
    // Here alone tollfree gives an error number and the standard library does not.
    account.note(TcpStream::connect_timeout(&open, SHORT_WAIT).map(drop).map_err(|error| error.kind().into()));
    let not_a_socket = TcpStream::from(OwnedFd::from(tempfile::tempfile().unwrap()));
    account.note(read_byte(not_a_socket));
}

pub fn time_outs(account: &mut Account) {
    let (mut near, far) = UnixStream::pair().unwrap();
    let clone = near.try_clone().unwrap();
    // A whole number of the kernel's ticks, at any of their usual lengths.
    let brief = Duration::from_millis(20);
    account.note(near.set_read_timeout(Some(Duration::ZERO)));
    account.note(near.set_read_timeout(Some(brief)).and_then(|()| clone.read_timeout()));
    account.note(read_byte(&clone));
    account.note(near.set_write_timeout(Some(brief)).and_then(|()| near.write_all(&vec![0; 8 << 20])));
    let near = UnixStream::from(OwnedFd::from(near));
    account.note(near.write_timeout());
    account.note(read_byte(&near));
    account.note(near.set_read_timeout(Some(Duration::MAX)));
    let writer = beside(move || {
        (0..5).for_each(|_| pause());
        (&far).write(&[3]).map(|count| (count, far))
    });
    account.note(read_byte(&near));
    account.note(writer().map(|(count, _)| count));
}

pub fn bulk_both_ways(account: &mut Account) {
    let (near, far) = pair();
    let echo = beside(move || io::copy(&mut io::BufReader::with_capacity(70_001, &far), &mut &far));
    let sender = near.try_clone().unwrap();
    let send = beside(move || (&sender).write_all(&pattern(6 << 20)).and_then(|()| sender.shutdown(Shutdown::Write)));
    let mut echoed = Vec::new();
    account.note((&near).read_to_end(&mut echoed).map(|count| (count, echoed == pattern(6 << 20))));
    account.note(send().and_then(|()| echo()));
}

pub fn names(account: &mut Account) {
    let listener = TcpListener::bind("localhost:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    account.note(listener.local_addr().map(|address| address.ip()));
    account.note(TcpStream::connect(("localhost", port)).map(drop));
    account.note(TcpStream::connect(format!("localhost:{port}")).map(drop));
    account.note(TcpStream::connect(("localhost".to_owned(), port)).map(drop));
    for malformed in ["localhost", "localhost:http", "127.0.0.1:65536", "local\0host:1", ""] {
        account.note(TcpStream::connect(malformed).map(drop));
    }
}

pub fn unix_sockets(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    account.note(UnixStream::connect(&path).map(drop));
    account.note(UnixStream::connect("x".repeat(200)).map(drop));
    let listener = UnixListener::bind(&path).unwrap();
    account.note(UnixListener::bind(&path).map(drop));
    let mut near = UnixStream::connect(&path).unwrap();
    let (far, peer) = listener.accept().unwrap();
    account.note(close_on_exec(&near));
    account.note(near.peer_addr().map(|address| (address.as_pathname() == Some(&path), peer.is_unnamed())));
    account.note(near.write_all(b"x").and_then(|()| (&far).read(&mut [])));
    account.note(read_byte(&far));
    drop((far, listener));
    account.note(near.read(&mut [0]));
    account.note(near.write(b"x"));
    account.note(UnixStream::connect(&path).map(drop));
    let name = std::os::unix::net::SocketAddr::from_abstract_name(path.as_os_str().as_encoded_bytes()).unwrap();
    let listener = UnixListener::bind_addr(&name).unwrap();
    account.note(UnixStream::connect_addr(&name).and_then(|_| listener.incoming().next().unwrap()).map(drop));
}

pub fn unix_backlog(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let callers = beside(move || (0..3).try_for_each(|number| UnixStream::connect(&path)?.write_all(&[number])));
    for _ in 0..3 {
        pause();
        account.note(listener.accept().and_then(|(stream, _)| read_byte(stream)));
    }
    account.note(callers());
}

pub fn datagrams(account: &mut Account) {
    let (near, far) = (UdpSocket::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (from, to, mut buffer) = (near.local_addr().unwrap(), far.local_addr().unwrap(), [0; 4]);
    account.note(near.send(b"unconnected"));
    account.note(near.send_to(&[0; 70_000], to));
    account.note(near.send_to(b"x", "[::1]:1"));
    for datagram in [&b"cut short"[..], b"", b"ok"] {
        account.note(near.send_to(datagram, to));
        account.note(far.peek_from(&mut buffer).map(|(count, sender)| (count, sender == from)));
        account.note(far.recv_from(&mut buffer).map(|(count, sender)| (count, sender == from, buffer)));
    }
    account.note(near.connect(to).and_then(|()| near.send(b"")));
    account.note(far.recv(&mut buffer));
    account.note(far.set_read_timeout(Some(SHORT_WAIT)).and_then(|()| far.recv(&mut buffer)));
    // A socket that is connected elsewhere keeps its port, and refuses the datagram.
    account.note(far.connect(to).and_then(|()| near.send(b"refused")));
    account.note(near.recv(&mut buffer));
}

pub fn shutdown_without_a_connection(account: &mut Account) {
    let folder = tempfile::tempdir().unwrap();
    let (listener, socket) =
        (UnixListener::bind(folder.path().join("socket")).unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.connect(socket.local_addr().unwrap()).unwrap();
    let (their_listener, their_socket) = (listener.try_clone().unwrap(), socket.try_clone().unwrap());
    let (acceptor, receiver) =
        (beside(move || their_listener.accept().map(drop)), beside(move || their_socket.recv(&mut [0])));
    pause();
    rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).unwrap();
    rustix::net::shutdown(&socket, rustix::net::Shutdown::Read).unwrap();
    account.note(acceptor());
    account.note(receiver());
}
