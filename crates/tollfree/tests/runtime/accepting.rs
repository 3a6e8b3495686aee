//! Several fibers, or clients, that accept from one listener.

use std::net;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tollfree::Group;
use tollfree::net::TcpListener;

use crate::support::*;

everywhere!(a_failed_accept_wakes_the_next_fiber, a_client_that_computes_holds_up_no_connection);

fn a_failed_accept_wakes_the_next_fiber(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            let listener = Rc::new(TcpListener::bind("127.0.0.1:0").unwrap());
            let acceptors = spawn_many(3, |_| {
                let listener = listener.clone();
                move || errno(listener.accept())
            });
            pause();
            let _caller = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let limit = getrlimit(Resource::Nofile);
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
            assert_eq!(join_all(acceptors), [Some(libc::EMFILE); 3]);
            setrlimit(Resource::Nofile, limit).unwrap();
            listener.accept().unwrap();
        });
    });
}

fn a_client_that_computes_holds_up_no_connection(on: On) {
    const COUNT: usize = 20;
    let (listener, waiting, accepted) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), AtomicUsize::new(0), AtomicUsize::new(0));
    on.run_group(Group::new().clients(2), |client| {
        let listener = listener.try_clone().unwrap();
        if client == 0 {
            let first_in_line = spawn(move || drop(listener.accept()));
            pause();
            waiting.store(1, Relaxed);
            while accepted.load(Relaxed) < COUNT {
                std::thread::sleep(SHORT_WAIT);
            }
            return first_in_line.cancel();
        }
        while waiting.load(Relaxed) == 0 {
            pause();
        }
        for _ in 0..COUNT {
            let address = listener.local_addr().unwrap();
            let caller =
                spawn(move || tollfree::sleep(SHORT_WAIT / 10).and_then(|()| net::TcpStream::connect(address)));
            listener.accept().unwrap();
            caller.join().unwrap().unwrap();
            accepted.fetch_add(1, Relaxed);
        }
    });
}
