//! The programs that these rows build, all stripped, into `bench/target/runtimes`.

use std::{fs, path::Path, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::harness::Program;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/sockets/runtimes");
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/runtimes");
const GO: Program = Program { name: "go", package: "golang-go" };
const MUSL: Program = Program { name: "musl-gcc", package: "musl-tools" };

#[derive(Clone, Copy, Debug)]
pub enum Built {
    /// Go's servers and load, linked statically. The others only start and end.
    Peer,
    StaticGo,
    DynamicGo,
    StaticMusl,
    DynamicMusl,
}

impl Built {
    pub fn path(self) -> PathBuf {
        Path::new(FOLDER).join(format!("{self:?}"))
    }

    fn compiler(self) -> Result<Command> {
        let go = |package, cgo| {
            let mut go = Command::new(GO.find()?);
            go.args(["build", "-C", "go", "-ldflags=-s -w", "-o"]).arg(self.path()).arg(package);
            go.env("CGO_ENABLED", cgo);
            Ok(go)
        };
        let musl = |options: &[&str]| {
            let mut musl = Command::new(MUSL.find()?);
            musl.args(["-O2", "-s", "start.c", "-o"]).arg(self.path()).args(options);
            Ok(musl)
        };
        match self {
            Self::Peer => go("./peer", "0"),
            Self::StaticGo => go("./start", "0"),
            Self::DynamicGo => go("./start", "1"),
            Self::StaticMusl => musl(&["-static"]),
            Self::DynamicMusl => musl(&[]),
        }
    }
}

pub fn build() -> Result<()> {
    fs::create_dir_all(FOLDER)?;
    for program in [Built::Peer, Built::StaticGo, Built::DynamicGo, Built::StaticMusl, Built::DynamicMusl] {
        let is_built = program.compiler()?.current_dir(SOURCES).status()?.success();
        ensure!(
            is_built,
            "cannot build {program:?}; the Go programs need Go 1.21 or later, which fetches the version in go.mod"
        );
    }
    Ok(())
}
