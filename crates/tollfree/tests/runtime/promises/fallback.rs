//! Where io_uring is refused, the same program runs on epoll.

use std::io::Write;

use tollfree::Group;

use crate::support::*;

/// The kinds of descriptor that this process has open.
fn open_kinds() -> String {
    let links =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

fn assert_runs_on_epoll(group: Group) {
    let outcome = try_run(group, |_| {
        let (mut near, far) = tcp_pair();
        near.write_all(&[3]).unwrap();
        (read_byte(far).unwrap(), open_kinds().contains("[eventpoll]"), open_kinds().contains("[io_uring]"))
    });
    assert_eq!(outcome.unwrap(), [(3, true, false)]);
}

#[test]
fn epoll_takes_over_whichever_part_of_io_uring_is_refused() {
    passes_in_own_process(&[], || {
        for refused in CONTAINER[..3].chunks(1).chain([CONTAINER]) {
            refusing(refused, || assert_runs_on_epoll(Group::new()));
            refusing(refused, || {
                assert_runs_on_epoll(Group::new().pool(tollfree::Calls::ALL, tollfree::Pool::polled()))
            });
        }
    });
}

#[test]
fn epoll_can_be_asked_for() {
    passes_in_own_process(&[("TOLLFREE_BACKEND", " Epoll\r")], || assert_runs_on_epoll(Group::new()));
}

#[test]
fn io_uring_is_used_where_it_is_allowed() {
    if needs_io_uring() {
        passes_in_own_process(&[], || {
            let kinds = On::Uring.run(open_kinds);
            assert!(kinds.contains("[io_uring]") && !kinds.contains("[eventpoll]"), "{kinds}");
        });
    }
}

#[test]
fn epoll_takes_over_from_an_io_uring_that_is_refused_later() {
    if !needs_io_uring() {
        return;
    }
    passes_in_own_process(&[], || {
        On::Uring.run(|| {
            let ((mut near, far), listener) = (tcp_pair(), tollfree::net::TcpListener::bind("127.0.0.1:0").unwrap());
            let address = listener.local_addr().unwrap();
            let (reader, acceptor) = (spawn(move || read_byte(far)), spawn(move || listener.accept().map(drop)));
            pause();
            assert!(open_kinds().contains("[io_uring]"));
            refuse(CONTAINER);
            assert!(!tollfree::fs::read("/proc/self/comm").unwrap().is_empty());
            near.write_all(&[5]).unwrap();
            let _caller = tollfree::net::TcpStream::connect(address).unwrap();
            assert_eq!((reader.join().unwrap().unwrap(), acceptor.join().unwrap().is_ok()), (5, true));
            // A wake from another thread still ends a sleep.
            tollfree::blocking(|| std::thread::sleep(SHORT_WAIT));
            assert!(!open_kinds().contains("[io_uring]"));
        });
    });
}
