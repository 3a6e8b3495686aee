//! This process's own limit on descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises it as far as is allowed. The soft limit is low only for the sake of `select`.
pub fn raise_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
