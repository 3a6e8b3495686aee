//! The differential suite in `conformance/`, with the kernel as the oracle.

mod support;

use std::process::Command;

#[test]
fn every_case_behaves_as_on_the_kernel() {
    if !support::needs(&["python3", "cc"]) {
        return;
    }
    // The suite is its own watchdog. Its limit is raised for an unoptimised library on a crowded machine.
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../conformance/check"))
        .args(["--limit", "30", "--", env!("CARGO_BIN_EXE_tollfree"), "run", "--"])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let remarks = report.lines().filter(|line| !line.starts_with("same ")).collect::<Vec<_>>().join("\n");
    assert!(output.status.success(), "{remarks}\n{}", String::from_utf8_lossy(&output.stderr));
    support::announce(&remarks);
}
