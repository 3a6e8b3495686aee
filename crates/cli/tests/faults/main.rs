//! What goes wrong at one end of a connection, and what the other end makes of it.
//!
//! A test sets a [`scene`]: two of the programs in `peers/`, which make one call at a time as they are told. The
//! handshake advances only inside reads and writes, so a [`script`] of such calls reaches each of its steps exactly.
//! Every test runs on TCP and on Unix sockets, and prints each case as it starts: the last one shown has failed.

#[path = "../support/mod.rs"]
mod support;

mod peer;
mod procfs;
mod scene;
mod script;

mod bad_handshakes;
mod footprint;
mod garbage;
mod handover;
mod kill;
mod settings;
mod shortage;
mod stepping;
mod stop;
mod unseen;
