//! A program that links the crate and uses rustix, as the crate does. The library must see the program's calls alone.

#![allow(unsafe_code)] // It runs groups, and closes a number.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, IntoRawFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tollfree::net::{TcpListener, TcpStream};
use tollfree::{Group, Sets, redirect, spawn};

use crate::launched_copy::{await_promotion, expect, launched_on_each_back_end};

/// A promoted connection on which a call that would hang fails.
fn promoted() -> (UnixStream, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    await_promotion([&near, &far]);
    near.set_nonblocking(true).and_then(|()| far.set_nonblocking(true)).unwrap();
    (near, far)
}

fn is_readable(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

fn write_poll_read_and_close() {
    let (near, mut far) = promoted();
    assert!(!is_readable(&near));
    far.write_all(b"request").unwrap();
    assert!(is_readable(&near));
    let mut request = [0; 7];
    assert_eq!((rustix::io::read(&near, &mut request), &request), (Ok(7), b"request"));
    assert_eq!(rustix::io::write(&near, b"reply"), Ok(5));
    expect(&far, b"reply");
    await_promotion([&near, &far]);

    (&near).write_all(b"last").unwrap();
    // SAFETY: the number has no other owner.
    unsafe { rustix::io::close(near.into_raw_fd()) };
    let mut rest = String::new();
    far.set_nonblocking(false).and_then(|()| far.read_to_string(&mut rest)).unwrap();
    assert_eq!(rest, "last");
}

#[test]
fn its_rustix_calls_use_the_rings_on_a_thread_and_on_a_fiber() {
    launched_on_each_back_end(|| {
        write_poll_read_and_close();
        // SAFETY: no fiber uses a thread-local or a lock.
        unsafe { Group::new().run(|_| write_poll_read_and_close()) }.unwrap();
    });
}

#[test]
fn a_socket_that_rustix_passes_keeps_its_unread_bytes() {
    launched_on_each_back_end(|| {
        let ((near, mut far), (sender, receiver)) = (promoted(), UnixStream::pair().unwrap());
        far.write_all(b"answer").unwrap();
        let (mut room, passed) = ([MaybeUninit::uninit(); 256], [near.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
        rustix::net::sendmsg(&sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
        drop(near);

        let mut control = RecvAncillaryBuffer::new(&mut room);
        rustix::net::recvmsg(&receiver, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty()).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut came)) = control.drain().next() else { panic!("nothing came") };
        let near = UnixStream::from(came.next().unwrap());
        near.set_nonblocking(false).unwrap();
        expect(&near, b"answer");
    });
}

#[test]
fn the_runtimes_waits_for_a_redirected_read_leave_its_connection_promoted() {
    let fibers = |_| {
        let (near, far) = UnixStream::pair().unwrap();
        let read_before_write = |near: UnixStream| {
            let reader = spawn(move || {
                let _scope = redirect(Sets::SOCKETS).unwrap();
                expect(&near, b"x");
                near
            });
            tollfree::sleep(std::time::Duration::from_millis(5)).unwrap();
            (&far).write_all(b"x").unwrap();
            reader.unwrap().join().unwrap()
        };
        // The first waits for the kernel, and the second for a ring.
        [(); 2].into_iter().fold(near, |near, ()| {
            let near = read_before_write(near);
            await_promotion([&near, &far]);
            near
        });
    };
    // SAFETY: no fiber uses a thread-local or a lock.
    launched_on_each_back_end(|| _ = unsafe { Group::new().run(fibers) }.unwrap());
}

/// A relay closes the program's descriptors, and its own get their numbers.
#[test]
fn the_crates_relay_leaves_the_librarys_connections_alone() {
    let fibers = |_| {
        let others = [(); 4].map(|()| promoted());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let far = listener.accept().unwrap().0;
        await_promotion([&near, &far]);
        (&far).write_all(b"unread").unwrap();
        let near = std::net::TcpStream::from(near);
        expect(&near, b"unread");
        (&near).write_all(b"reply").unwrap();
        expect(&far, b"reply");
        others.iter().for_each(|(near, far)| await_promotion([near, far]));
    };
    // SAFETY: no fiber uses a thread-local or a lock.
    launched_on_each_back_end(|| _ = unsafe { Group::new().run(fibers) }.unwrap());
}
