//! HTTP/1.1 (RFC 9110 and 9112) for static files, with no socket in sight.

mod conditions;
mod outbox;
mod ranges;
mod request;
mod response;
mod session;
mod status;
mod target;

pub use session::{Awaited, Session, Step};
