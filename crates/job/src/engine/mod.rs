//! Matches messages with receives, and moves their bytes. All of it runs under one lock, and none of it waits.
//!
//! A short message is **eager**: it travels in the link, and is copied to the heap if no receive is posted for it. A
//! long one stays in the sender's buffer, and only an **offer** travels. Once that is matched, the bytes move once:
//!
//! | the sender is | the receiver | the sender |
//! |---|---|---|
//! | on this host | reads its memory (`direct`), and asks for `Help` | writes the second half, if it looks in time |
//! | on another | pulls the loan | takes no part: its fabric's engine writes |
//! | either, when that is refused | sends `Push` | sends `Piece`s through the link |
//!
//! A sender pays **credit** for each message, and gets it back once a receive has taken that. So unexpected messages
//! are bounded. Those of collectives need none, since no node gets more than one collective ahead, and they have queues
//! of their own, so a program's unreceived messages never hold them up.

#![allow(unsafe_code)] // Operations point at the program's buffers.

mod direct;
mod members;
mod partner;
mod progress;
mod receive;
mod record;
mod rounds;
mod send;
mod shortcut;
pub mod signature;
pub mod state;
