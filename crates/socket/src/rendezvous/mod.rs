//! How two ends meet where `sock_diag` cannot pair them: across network namespaces, and through NAT.
//!
//! Abstract names stop at a namespace's border, so one end listens in a [folder] that both can see, and the other calls.
//! Anyone who sees the folder can list its names, take them and call them. So a name only *finds* a candidate. Each end
//! then *proves* that the process on this **meeting socket** holds the far end, and only after that does the ordinary
//! [handshake](crate::handshake) send any memory over it.
//!
//! | connection | found by | proved by |
//! |---|---|---|
//! | TCP | the moment at which one agreed byte crossed: `search` | the timing of the next writes: `proof` |
//! | Unix | the inode of the accepted end: `unix` | what the kernel says of the two sockets: `unix` |
//!
//! Nothing is added to the program's stream, and a failure leaves the connection in the kernel.

mod checkpoints;
pub mod folder;
pub(crate) mod name;
mod packet;
mod place;
mod proof;
mod schedule;
pub(crate) mod search;
pub(crate) mod token;
pub(crate) mod unix;
