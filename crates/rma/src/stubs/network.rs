//! What takes the place of `network` without the feature `fabric`: only this host is reached.

use std::io::{Error, ErrorKind};

/// Says how to get the feature.
pub fn missing(what: &str) -> Error {
    let message = format!(
        "{what} needs tollfree's cargo feature `fabric`: install libfabric's headers (on Debian: apt install \
         libfabric-dev), and build with `features = [\"fabric\"]` on the dependency, or with `--features fabric`"
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// Fails if the environment asks this process to listen.
pub fn check_not_listening() -> std::io::Result<()> {
    let variable = ["TOLLFREE_LISTEN", "TOLLFREE_ROOT"].into_iter().find(|name| crate::rank::raw(name).is_some());
    variable.map_or(Ok(()), |variable| Err(missing(&format!("listening for other hosts, as {variable} asks,"))))
}

pub mod names {
    use std::io::Result;

    use super::{check_not_listening, missing};
    use crate::address::{Address, Name, Reach};
    use crate::peer::Peer;

    pub fn take(address: &Address<'_>) -> Result<Name> {
        check_not_listening().and_then(|()| address.take_here())
    }

    pub fn reach(address: &Address<'_>) -> Result<Reach> {
        match address.host {
            Some(_) => Err(missing(&format!("reaching the {address}"))),
            None => address.connect(address.name).map(|(socket, owner)| Reach::Here(socket, owner)),
        }
    }

    pub fn reach_back(address: &Address<'_>, _: Peer) -> Result<Reach> {
        reach(address)
    }
}

pub mod directory {
    use std::os::fd::OwnedFd;

    use crate::address::ServiceKind;
    use crate::peer::Peer;

    pub struct Published;

    pub fn publish(_: ServiceKind, _: String, _: impl Fn(OwnedFd, Peer)) -> Published {
        Published
    }

    pub fn share_with_servers(_: &str) {}
}

pub mod process {
    pub fn cache_counts() -> [u64; 4] {
        [0; 4]
    }
}

pub mod poller {
    /// It is never enabled.
    #[derive(Debug, Default)]
    pub struct Poller(());

    impl Poller {
        pub fn enable_if(&self, _: bool) {}

        pub fn expect(&self, _: usize) {}

        #[inline(always)]
        pub fn is_enabled(&self) -> bool {
            false
        }

        #[inline(always)]
        pub fn poll(&self) -> bool {
            false
        }

        #[inline(always)]
        pub fn flush(&self) {}

        pub fn spin<T>(&self, _: impl FnMut() -> Option<T>) -> Option<T> {
            None
        }
    }
}
