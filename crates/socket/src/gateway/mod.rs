//! What a program and its host's gateway share, for a TCP connection to another host.
//!
//! ```text
//!   program ==== channel ==== gateway ---- updates ---- gateway ==== channel ==== program
//!      '------------------------ the kernel's connection ---------------------------'
//! ```
//!
//! Each program has an ordinary channel, whose other side is its gateway. The two gateways [`mirror`] the channels: bytes
//! and the writer's words one way, the reader's words the other. They keep nothing that the channels do not have, so a new
//! gateway can go on where a dead one stopped. A ring's head moves only when the far program has read, which bounds memory
//! and lets a reader that has stopped hold up no other.
//!
//! The unread stream is still the ring's bytes and then the kernel's. But the reader hears of the ring late, and the kernel's
//! bytes can overtake that news. So three rules differ from those of [one host](crate::order):
//!
//! | rule | how |
//! |---|---|
//! | The writer **grants** the kernel's bytes. | Before each kernel write it raises a count, which travels behind the ring's bytes. |
//! | An invitation is for good. | From then on the reader is **bound**: it reads the kernel only as far as it has been granted. |
//! | Sealing takes a round trip. | Anyone's seal ends all four rings. A reader stays bound until its gateway marks the ring **final**. |
//!
//! A bound reader reports no end of the stream. So whatever becomes of the gateways, a loss ends in a reset: see `ending`.
//! The program's side of all this is in `remote.rs`, and [`request`] is how it reaches its gateway.

pub(crate) mod ending;
pub mod mirror;
pub mod request;
