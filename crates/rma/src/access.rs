//! The rights of importers.

/// What importers may do. The exporter can always read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Fetch. The kernel enforces this.
    Read,
    /// Fetch, send and notify.
    ReadWrite,
}
