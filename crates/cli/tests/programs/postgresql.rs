//! PostgreSQL, which forks for each connection, with its server and its clients run by different users.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{
    Address, Counters, Process, Scratch, TOLLFREE, assert_same_bytes, eventually, free_port, launched, launched_by,
    needs, needs_root, noise, plain, run,
};

const NOBODY: u32 = 65534;

#[derive(Clone, Copy)]
enum Transport {
    Tcp,
    Unix,
}

struct Database {
    _server: Process,
    host: String,
    port: String,
    files: Scratch,
}

impl Database {
    /// Starts a new database as `nobody`, unless the test is to be skipped.
    fn start(transport: Transport) -> Option<Self> {
        if !(needs(&["initdb", "postgres", "pg_isready", "psql", "pgbench"]) && needs_root()) {
            return None;
        }
        let (files, port) = (Scratch::new(), free_port().to_string());
        let folder = files.root().to_str().unwrap().to_owned();
        chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        let as_nobody = |mut command: Command| {
            command.uid(NOBODY).gid(NOBODY).env_clear().env("HOME", &folder).env("PGDATA", "data").current_dir(&folder);
            command
        };
        run(as_nobody(plain("initdb")).args(["--no-sync", "--auth=trust", "--username=tester"]));
        // The build folder may be closed to that user. Another process copies, or a fork here could keep the file busy.
        run(plain("install").arg(TOLLFREE).arg(&folder));
        let mut server = as_nobody(launched_by(&files.path("tollfree"), &[], "postgres"));
        server.args(["-F", "-h", "127.0.0.1", "-p", &port, "-k", &folder]);
        let server = Process::serving(&mut server, &Address::Unix(files.path(&format!(".s.PGSQL.{port}"))));
        let host = match transport {
            Transport::Tcp => "127.0.0.1".to_owned(),
            Transport::Unix => folder,
        };
        let database = Self { _server: server, host, port, files };
        eventually("it has started up", || Process::start(&mut database.client("pg_isready")).wait().0.success());
        Some(database)
    }

    fn client(&self, program: &str) -> Command {
        let mut command = launched(program);
        command.args(["-h", &self.host, "-p", &self.port, "-U", "tester"]).env("PGDATABASE", "postgres");
        command
    }

    /// A connection that takes a command on each line.
    fn session(&self) -> Process {
        Process::start(self.client("psql").args([
            "--no-psqlrc",
            "--no-align",
            "--tuples-only",
            "--set=ON_ERROR_STOP=1",
        ]))
    }
}

fn assert_pgbench_keeps_the_books(transport: Transport) {
    let Some(database) = Database::start(transport) else { return };
    run(database.client("pgbench").args(["--initialize", "--quiet"]));
    let pgbench = Process::start(database.client("pgbench").args(["--client=4", "--jobs=2", "--transactions=500"]));
    let (report, counters) = Counters::until_the_end(pgbench);
    assert!(report.contains("actually processed: 2000/2000"), "{report}");
    let books = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts), \
                 sum(delta) = (SELECT sum(tbalance) FROM pgbench_tellers) FROM pgbench_history;";
    assert_eq!(database.session().ask(books), "2000|t|t");
    counters.assert_promoted();
}

fn assert_copy_returns_every_row(transport: Transport) {
    const ROWS: usize = 20_000;
    let Some(database) = Database::start(transport) else { return };
    let rows: String = (0..ROWS).map(|row| format!("{row}\t{}\n", noise(1 + row % 700, row))).collect();
    let (input, output) = (database.files.write("input", rows), database.files.path("output"));
    let mut session = database.session();
    let backend = session.ask("SELECT pg_backend_pid();").parse().unwrap();
    for number in 0..300 {
        assert_eq!(session.ask(&format!("SELECT {number} * 2;")), (number * 2).to_string());
    }
    let before = Counters::of_all(&[backend]);
    assert_eq!(session.ask("CREATE TABLE rows (id int, words text);"), "CREATE TABLE");
    assert_eq!(session.ask(&format!("\\copy rows FROM {}", input.display())), format!("COPY {ROWS}"));
    let copy_out = format!("\\copy (SELECT * FROM rows ORDER BY id) TO {}", output.display());
    assert_eq!(session.ask(&copy_out), format!("COPY {ROWS}"));
    assert_same_bytes(&output, &input);
    before.assert_promoted();
    let after = Counters::of_all(&[backend]);
    assert!(after.by_ring() > before.by_ring() + (256 << 10), "the rows did not come by ring: {after:?}");
    Counters::of(&session).assert_promoted();
}

#[test]
fn pgbench_keeps_the_books_over_tcp() {
    assert_pgbench_keeps_the_books(Transport::Tcp);
}

#[test]
fn pgbench_keeps_the_books_over_the_unix_socket() {
    assert_pgbench_keeps_the_books(Transport::Unix);
}

#[test]
fn copy_returns_every_row_over_tcp() {
    assert_copy_returns_every_row(Transport::Tcp);
}

#[test]
fn copy_returns_every_row_over_the_unix_socket() {
    assert_copy_returns_every_row(Transport::Unix);
}
