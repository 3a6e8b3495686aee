//! The same source text is compiled against the standard library, with threads, and against tollfree, with fibers.
//! Each script writes down what it sees, and the two accounts must be equal.

#![allow(clippy::duplicate_mod)] // That is the point.
#![allow(clippy::useless_conversion)] // Useless only on the standard library's side.

use std::fmt::Debug;
use std::io;

use crate::support::{On, everywhere, watched};

#[derive(Default)]
pub struct Account(Vec<String>);

impl Account {
    /// Notes an outcome, with its line. An error counts by its kind and number, not by its wording.
    #[track_caller]
    fn note<T: Debug>(&mut self, outcome: io::Result<T>) {
        let outcome = outcome.map_err(|error| (error.kind(), error.raw_os_error()));
        self.0.push(format!("line {}: {outcome:?}", std::panic::Location::caller().line()));
    }

    fn of(script: fn(&mut Self)) -> Vec<String> {
        let mut account = Self::default();
        script(&mut account);
        account.0
    }
}

#[path = "."]
mod with_std {
    pub mod api {
        pub use std::fs;
        pub use std::net::{TcpListener, TcpStream, UdpSocket};
        pub use std::os::unix::net::{UnixListener, UnixStream};

        pub fn beside<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> impl FnOnce() -> T {
            let thread = std::thread::spawn(f);
            || thread.join().unwrap()
        }
    }
    pub mod files;
    pub mod sockets;
}

#[path = "."]
mod with_tollfree {
    pub mod api {
        pub use tollfree::fs;
        pub use tollfree::net::*;

        /// On a fiber if the caller is one.
        pub fn beside<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> Box<dyn FnOnce() -> T> {
            if tollfree::spawn(|| ()).is_err() {
                return Box::new(super::super::with_std::api::beside(f));
            }
            let fiber = tollfree::spawn(f).unwrap();
            Box::new(|| fiber.join().unwrap())
        }
    }
    pub mod files;
    pub mod sockets;
}

fn compare(on: On, by_std: fn(&mut Account), by_tollfree: fn(&mut Account)) {
    let expected = watched(|| Account::of(by_std));
    assert!(!expected.is_empty());
    let off_fibers = (on == On::Uring).then(|| watched(|| Account::of(by_tollfree)));
    for account in [on.run(|| Account::of(by_tollfree))].into_iter().chain(off_fibers) {
        account.iter().zip(&expected).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        assert_eq!(account.len(), expected.len());
    }
}

macro_rules! scripts {
    ($($module:ident::$script:ident),* $(,)?) => {$(
        fn $script(on: On) {
            compare(on, with_std::$module::$script, with_tollfree::$module::$script);
        }
        everywhere!($script);
    )*};
}

scripts!(
    sockets::tcp_conversation,
    sockets::tcp_endings,
    sockets::tcp_failures,
    sockets::time_outs,
    sockets::bulk_both_ways,
    sockets::names,
    sockets::unix_sockets,
    sockets::unix_backlog,
    sockets::datagrams,
    sockets::shutdown_without_a_connection,
    files::every_way_to_open,
    files::failures,
    files::random_walk,
    files::shared_position,
    files::named_pipe,
    files::silent_writer,
);
