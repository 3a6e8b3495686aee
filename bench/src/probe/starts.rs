//! What it costs to start a program and see it end. If this process is launched, so is each child.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Result, ensure};

use crate::harness::{Sample, stats};

/// Microseconds for each start. `program` ends at once, and first prints its mappings if it has an argument.
pub fn time(program: &Path, time: Duration) -> Result<Sample> {
    let mut command = Command::new(program);
    // Cargo's library path would add failed look-ups to every start.
    command.env_remove("LD_LIBRARY_PATH");
    let timing = stats::repeat(time, || {
        ensure!(command.status()?.success(), "{} failed", program.display());
        Ok(())
    })?;
    let preloaded = maps_tollfree(&String::from_utf8_lossy(&command.arg("maps").output()?.stdout));
    Ok(Sample { value: timing.mean_ns / 1e3, preloaded, ..Sample::default() })
}

/// Only a file's own name counts, since the checkout's folder may have the project's.
fn maps_tollfree(maps: &str) -> bool {
    maps.lines().filter_map(|line| line.rsplit_once('/')).any(|(_, name)| name.contains("tollfree"))
}

#[test]
fn a_folder_with_the_projects_name_proves_nothing() {
    let maps = |file| maps_tollfree(&format!("400000-401000 r-xp 00000000 fe:00 7 {file}\n"));
    assert_eq!(["/tmp/libtollfree.so", "/memfd:tollfree (deleted)", "/tollfree/start"].map(maps), [true, true, false]);
}
