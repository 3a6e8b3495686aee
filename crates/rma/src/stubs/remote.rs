//! What takes the place of `remote` without the feature `fabric`. No address leads here, and nothing can be made.

pub mod node {
    use std::io::Result;

    use super::import::RemoteImport;
    use crate::access::Access;
    use crate::address::{Address, Node};
    use crate::connection::Connection;
    use crate::network::missing;

    pub fn import(_: Node, address: &Address<'_>) -> Result<(RemoteImport, Access, usize)> {
        Err(missing(&format!("reaching the {address}")))
    }

    pub fn connect(_: Node, address: &Address<'_>) -> Result<Connection> {
        Err(missing(&format!("reaching the {address}")))
    }
}

pub mod import {
    use std::convert::Infallible;
    use std::io::{Error, Result};

    use tollfree_rma_protocol::update::Update;

    pub type Started<B> = std::result::Result<PendingTransfer<B>, (Error, B)>;

    #[derive(Clone)]
    pub enum RemoteImport {}

    impl RemoteImport {
        pub fn has_ended(&self) -> bool {
            match *self {}
        }

        pub fn send(&self, _: usize, _: &[u8], _: Option<u64>) -> Result<()> {
            match *self {}
        }

        pub fn fetch(&self, _: usize, _: &mut [u8]) -> Result<()> {
            match *self {}
        }

        pub fn update(&self, _: usize, _: Update) -> Result<u64> {
            match *self {}
        }

        pub fn start_send<B>(&self, _: impl FnOnce(usize) -> Result<usize>, _: B, _: Option<u64>) -> Started<B> {
            match *self {}
        }

        pub fn start_fetch<B>(&self, _: impl FnOnce(usize) -> Result<usize>, _: B) -> Started<B> {
            match *self {}
        }
    }

    pub struct PendingTransfer<B>(Infallible, B);

    impl<B> PendingTransfer<B> {
        pub fn is_done(&self) -> bool {
            match self.0 {}
        }

        pub fn wait(&self) -> Result<()> {
            match self.0 {}
        }

        pub fn into_buffer(self) -> B {
            self.1
        }
    }
}

#[allow(missing_docs, unsafe_code, clippy::missing_safety_doc)] // `remote/loan.rs` has the contracts.
pub mod loan {
    use std::sync::Arc;

    use crate::peer::Peer;

    type Waker = Arc<dyn Fn() + Send + Sync>;

    pub enum Loan {}

    impl Loan {
        pub unsafe fn new(_: Peer, _: u64, _: *const [u8], _: Waker) -> Option<Self> {
            None
        }

        pub fn outcome(&self) -> Option<bool> {
            match *self {}
        }

        pub fn recall(&self) -> bool {
            match *self {}
        }
    }

    pub enum Pull {}

    impl Pull {
        pub unsafe fn start(_: Peer, _: u64, _: *mut [u8], _: Waker) -> Option<Self> {
            None
        }

        pub fn outcome(&self) -> Option<bool> {
            match *self {}
        }
    }
}
