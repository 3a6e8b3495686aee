//! Why a launched process promotes nothing, although tollfree has entered it.

use core::ffi::CStr;

/// Why some code was not patched. The process shows this in the name of an empty mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unpatched {
    /// The kernel does not let the process write to its own code.
    ReadOnly,
    /// The code is not as expected.
    UnknownCode,
    /// The process had a second thread before the code could be patched.
    Threads,
}

impl Unpatched {
    /// The mapping's name.
    pub fn mapping_name(self) -> &'static CStr {
        match self {
            Self::ReadOnly => c"tollfree-unpatched-read-only",
            Self::UnknownCode => c"tollfree-unpatched-unknown-code",
            Self::Threads => c"tollfree-unpatched-threads",
        }
    }

    /// Finds the mapping in the text of `/proc/PID/maps`.
    pub fn find(maps: &str) -> Option<Self> {
        let is_mapped = |why: &Self| why.mapping_name().to_str().is_ok_and(|name| maps.contains(name));
        [Self::ReadOnly, Self::UnknownCode, Self::Threads].into_iter().find(is_mapped)
    }
}
