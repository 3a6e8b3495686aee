//! A new PostgreSQL database, whose server runs as `nobody` and trusts the user `tester`.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Address, Process, Scratch, TOLLFREE, eventually, free_port, launched_by, needs, needs_root, plain, run};

const NOBODY: u32 = 65534;

/// The server listens on 127.0.0.1, and on a Unix socket among its files.
pub struct Postgresql {
    /// The postmaster.
    pub process: Process,
    /// The port, which also names the Unix socket.
    pub port: String,
    /// The folder that holds the database.
    pub files: Scratch,
}

impl Postgresql {
    /// Starts one without tollfree, unless the test is to be skipped.
    pub fn plain() -> Option<Self> {
        Self::start(|_| plain("postgres"))
    }

    /// Starts one under `tollfree run`, unless the test is to be skipped.
    pub fn launched() -> Option<Self> {
        Self::start(|files| {
            // The build folder may be closed to that user. Another process copies, or a fork here could keep it busy.
            run(plain("install").arg(TOLLFREE).arg(files.root()));
            launched_by(&files.path("tollfree"), &[], "postgres")
        })
    }

    fn start(server: impl FnOnce(&Scratch) -> Command) -> Option<Self> {
        if !(needs(&["initdb", "postgres", "pg_isready"]) && needs_root()) {
            return None;
        }
        let (files, port) = (Scratch::new(), free_port().to_string());
        let folder = files.root().to_str().unwrap();
        chown(folder, Some(NOBODY), Some(NOBODY)).unwrap();
        let as_nobody = |mut command: Command| {
            command.uid(NOBODY).gid(NOBODY).env_clear().env("HOME", folder).env("PGDATA", "data").current_dir(folder);
            command
        };
        run(as_nobody(plain("initdb")).args(["--no-sync", "--auth=trust", "--username=tester"]));
        let mut server = as_nobody(server(&files));
        server.args(["-F", "-h", "127.0.0.1", "-p", &port, "-k", folder]);
        let process = Process::serving(&mut server, &Address::Unix(files.path(&format!(".s.PGSQL.{port}"))));
        let mut ask = plain("pg_isready");
        ask.args(["-h", folder, "-p", &port, "-U", "tester", "-d", "postgres"]);
        eventually("it has started up", || Process::start(&mut ask).wait().0.success());
        Some(Self { process, port, files })
    }
}
