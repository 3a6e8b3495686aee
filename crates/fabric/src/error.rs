//! How a session fails.

/// Why a session ended, or never began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionError {
    /// The connection ended or could not be made, with this error number or zero.
    Disconnected(i32),
    /// The peer was silent for too long.
    Silent,
    /// The two have different secrets.
    Secret,
    /// The two are nodes of different jobs that have the same root.
    Job,
    /// The peer speaks this other version.
    Version(u64),
    /// The peer broke the protocol.
    Garbage,
}
