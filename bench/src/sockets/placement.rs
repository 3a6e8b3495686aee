//! Where a server and its client run.

use anyhow::Result;

use super::End;
use crate::harness::{Process, Setup};
use crate::probe::Probe;

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Apart,
    Unpinned,
    OneCore,
    /// Confined to two CPUs with a hog on each, so that a larger machine offers no way out.
    Hogs,
}

impl Placement {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Apart => "pinned apart",
            Self::Unpinned => "unpinned",
            Self::OneCore => "on one core",
            Self::Hogs => "beside two CPU hogs",
        }
    }

    /// Empty means anywhere.
    pub fn cpus(self, setup: &Setup, end: End) -> &[usize] {
        match (self, end) {
            (Self::Unpinned, _) => &[],
            (Self::Apart, End::Server) => &setup.cpus[..1],
            (Self::Apart, End::Client) | (Self::OneCore, _) => &setup.cpus[1..],
            (Self::Hogs, _) => &setup.cpus,
        }
    }

    pub fn start_hogs(self, setup: &Setup) -> Result<Vec<Process>> {
        let cpus = if self == Self::Hogs { &setup.cpus[..] } else { &[] };
        cpus.iter().map(|&cpu| Probe::Hog.start(setup, None, &[cpu])).collect()
    }
}
