//! The operator's switches, which every spin obeys.

/// Reads the settings, and makes the page through which `tollfree ctl` can change them.
///
/// Call it before there is a peer to wait for. Only a process's first call makes a system call.
pub fn follow_switches() {
    if !tollfree_runtime::settings().off {
        tollfree_runtime::counters_page();
    }
}
