//! The doctor's word on a program that a test has running anyway.

use super::{TOLLFREE, eventually, plain};

/// Waits for the verdict `gaining` on each of these. A short look may catch only a heartbeat, which takes the kernel.
#[track_caller]
pub fn assert_doctor_approves(pids: &[u32]) {
    for pid in pids {
        eventually("the doctor sees the gain", || {
            let output = plain(TOLLFREE).args(["doctor", &pid.to_string(), "--for", "20ms"]).output().unwrap();
            let report = String::from_utf8_lossy(&output.stdout);
            eprintln!("{report}");
            report.contains("): gaining: ")
        });
    }
}
