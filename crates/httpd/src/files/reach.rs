//! The two ways in which a file is sought.

/// Whether a call may wait for the disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Memory,
    Disk,
}
