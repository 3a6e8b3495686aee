//! PostgreSQL, which forks for each connection, with its server and its clients run by different users.

use std::process::Command;

use crate::support::{Counters, Postgresql, Process, assert_same_bytes, launched, needs, noise, run};

#[derive(Clone, Copy)]
enum Transport {
    Tcp,
    Unix,
}

struct Database {
    server: Postgresql,
    host: String,
}

impl Database {
    /// Starts a new database, unless the test is to be skipped.
    fn start(transport: Transport) -> Option<Self> {
        let server = needs(&["psql", "pgbench"]).then(Postgresql::launched)??;
        let host = match transport {
            Transport::Tcp => "127.0.0.1",
            Transport::Unix => server.files.root().to_str().unwrap(),
        };
        Some(Self { host: host.to_owned(), server })
    }

    fn client(&self, program: &str) -> Command {
        let mut command = launched(program);
        command.args(["-h", &self.host, "-p", &self.server.port, "-U", "tester"]).env("PGDATABASE", "postgres");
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
    let (input, output) = (database.server.files.write("input", rows), database.server.files.path("output"));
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
