//! The manual's recipes, run from its text, behind a client that is not launched and keeps no connection open.

use std::path::Path;

use serde_json::Value;

use crate::host::{Guest, Host};
use crate::support::{TEST_PROGRAMS, TOLLFREE, eventually};

const PAGE: &str = include_str!("../../../../docs/reference/recipes.md");
const PYTHON_APP: &str =
    r#"echo 'def app(_, start): start("200 OK", [("Content-Length", "2")]); return [b"42"]' >app.py"#;
const BACK_END: &str = "tollfree run -- gunicorn -b 127.0.0.1:8000 -k gthread --keep-alive 75 app:app &";
const WEB_LOAD: &str = r#"until [ "$(curl -s 127.0.0.1:8080)" = 42 ]; do sleep 0.1; done
    wrk -t1 -c1 -d5m -H 'Connection: close' http://127.0.0.1:8080/ &"#;

fn recipe(heading: &str) -> &'static str {
    let (_, section) = PAGE.split_once(&format!("\n## {heading}\n")).unwrap();
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

/// Types some scripts into one shell, in a new folder, with a copy of the command that every user can run.
fn follow(host: &Host, scripts: &[&str]) -> Guest {
    let start = format!(
        "mkdir -m 755 /run/bin; mkdir -m 777 /run/recipe; cd /run/recipe; cp {TOLLFREE} /run/bin
        PATH=/run/bin:{}:$PATH:$(ls -d /usr/lib/postgresql/*/bin | tail -1); exec >&2",
        Path::new(TEST_PROGRAMS).join("bin").display()
    );
    host.start(&["sh", "-ec", &[&[start.as_str()], scripts, &["wait"]].concat().join("\n")])
}

/// Waits until rings carry most of a program's bytes.
#[track_caller]
fn await_gain(host: &Host, shell: &Guest, program: &str) {
    eventually(program, || {
        assert!(!shell.process.has_ended());
        let (_, output, _) = host.attempt(&["doctor", "--running", program, "--for", "200ms", "--json"]);
        // While the program is not running yet, the doctor returns at once.
        std::thread::sleep(std::time::Duration::from_millis(if output.is_empty() { 100 } else { 0 }));
        serde_json::from_str::<Value>(&output).is_ok_and(|report| report["verdict"] == "gaining")
    });
}

#[test]
fn haproxy() {
    let Some(host) = Host::with(&["haproxy", "gunicorn", "curl", "wrk"]) else { return };
    await_gain(&host, &follow(&host, &[PYTHON_APP, BACK_END, recipe("HAProxy"), WEB_LOAD]), "gunicorn");
}

#[test]
fn gunicorn() {
    let Some(host) = Host::with(&["nginx", "gunicorn", "curl", "wrk"]) else { return };
    await_gain(&host, &follow(&host, &[PYTHON_APP, recipe("gunicorn"), WEB_LOAD]), "gunicorn");
}

#[test]
fn php_fpm_and_mariadb() {
    let Some(host) = Host::with(&["nginx", "php-fpm8.2", "mariadbd", "curl", "wrk"]) else { return };
    let database = r"mkdir data; printf '[server]\nuser=root\ndatadir=%s/data\nsocket=%s/socket\npid-file=%s/pid\n' $PWD $PWD $PWD >my.cnf
        printf 'skip-grant-tables\ninnodb-log-file-size=4M\n' >>my.cnf";
    let shell = follow(&host, &[database, recipe("MariaDB"), recipe("php-fpm"), WEB_LOAD]);
    ["php-fpm8.2", "mariadbd"].iter().for_each(|program| await_gain(&host, &shell, program));
}

#[test]
fn pgbouncer() {
    let Some(host) = Host::with(&["pgbouncer", "postgres", "runuser"]) else { return };
    let database = r#"runuser -u postgres -- initdb -N -A trust data; echo '"postgres" "secret"' >users.txt
        runuser -u postgres -- tollfree run -- postgres -D data -k '' &
        until pg_isready -h 127.0.0.1; do sleep 0.1; done"#;
    let load = r#"export PGHOST=127.0.0.1 PGPORT=6432 PGUSER=postgres PGPASSWORD=secret
        until psql -c 'select 1'; do sleep 0.1; done; echo 'select 1' >query; pgbench -nC -T300 -f query &"#;
    await_gain(&host, &follow(&host, &[database, recipe("PgBouncer"), load]), "postgres");
}

#[test]
fn node() {
    let Some(host) = Host::with(&["node"]) else { return };
    await_gain(&host, &follow(&host, &[recipe("Node")]), "node");
}

#[test]
fn java() {
    let Some(host) = Host::with(&["java", "gunicorn", "curl"]) else { return };
    let ready = "until curl -s 127.0.0.1:8000; do sleep 0.1; done";
    await_gain(&host, &follow(&host, &[PYTHON_APP, BACK_END, ready, recipe("Java")]), "java");
}
