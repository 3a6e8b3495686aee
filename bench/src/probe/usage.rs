//! What a process has used, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// CPU time of all threads, from the scheduler's nanosecond count; `/proc/PID/stat` counts only ticks.
pub fn cpu_us(pid: u32) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let line = fs::read_to_string(thread?.path().join("schedstat")).context("this kernel has no schedstat")?;
        nanoseconds += line.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    Ok(nanoseconds / 1e3)
}

/// Whether this process has the library.
pub fn is_preloaded() -> Result<bool> {
    Ok(fs::read_to_string("/proc/self/maps")?.contains("libtollfree"))
}

/// Private memory, plus this process's share of shared memory: summed over processes, each page counts once.
pub fn resident_kib(pid: u32) -> Result<f64> {
    private_and_shared(&fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?).context("cannot read smaps_rollup")
}

fn private_and_shared(rollup: &str) -> Option<f64> {
    let field = |name| rollup.split_once(name)?.1.split_whitespace().next()?.parse::<f64>().ok();
    Some(field("Pss_Anon:")? + field("Pss_Shmem:")?)
}

#[test]
fn mapped_files_are_not_counted() {
    assert_eq!(private_and_shared("Pss: 445 kB\nPss_Anon:  112 kB\nPss_File: 325 kB\nPss_Shmem: 8 kB\n"), Some(120.0));
}
