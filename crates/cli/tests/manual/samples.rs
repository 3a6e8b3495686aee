//! The C and shell samples work, and no sample goes unchecked. The Rust ones are doctests of the `tollfree` crate.

use std::path::Path;
use std::{env, thread};

use rustix::process::geteuid;

use crate::page::Page;
use crate::support::{CProgram, Scratch, TOLLFREE, needs, needs_that, plain, run};

const DOCTESTS: &str = include_str!("../../../tollfree/src/manual.rs");
/// Clients that keep a server busy enough to be promoted.
const LOADS: [&str; 2] = ["redis-benchmark", "wrk"];
const OTHER_PROGRAMS: [&str; 4] = ["cc", "pkg-config", "redis-cli", "redis-server"];

/// A reader sees that a program in the background is ready before typing on. These stand in for that.
const PRELUDE: &str = r#"
ip link set lo up
server=
await() { until "$@"; do kill -0 $!; sleep 0.02; done; }
listens() { grep -q ' 0A ' /proc/net/tcp && tollfree stat $server >/dev/null 2>&1; }
has_ring_bytes() { tollfree stat $server --json | grep -q '"ring_in_bytes": [1-9]'; }
started() { if [ -z "$server" ]; then server=$!; await listens; else await has_ring_bytes; fi; }
"#;

#[test]
fn no_sample_escapes_its_check() {
    let mut faults = Vec::new();
    for page in Page::all() {
        for sample in &page.samples {
            let fault = match (sample.language.as_str(), sample.is_excused) {
                ("rust", false) if !DOCTESTS.contains(&format!("/{}\")", page.path.display())) => {
                    "add the page to crates/tollfree/src/manual.rs"
                }
                ("rust" | "c" | "sh" | "text", false) => continue,
                ("sh", true) if plain("sh").args(["-nc", &sample.code]).status().unwrap().success() => continue,
                ("sh", true) => "correct its syntax",
                (_, true) => "only a shell sample can be excused from running",
                (_, false) => "fence it as rust, c, sh or text",
            };
            faults.push(format!("{}: `{}`: {fault}", page.path.display(), sample.code.lines().next().unwrap_or("")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_c_samples_work() {
    if needs(&["cc"]) {
        let (pages, scratch) = (Page::all(), Scratch::new());
        let sources: Vec<_> = pages.iter().flat_map(|page| page.code("c")).collect();
        assert!(!sources.is_empty());
        for source in sources {
            let program = CProgram::build(scratch.write("sample.c", source), &[]);
            run(&mut plain(&program));
        }
    }
}

#[test]
fn the_shell_samples_work() {
    if !needs(&["unshare", "ip"]) {
        return;
    }
    let probe = plain("unshare").args(isolation()).arg("true").output().unwrap();
    if needs_that(probe.status.success(), "network and pid namespaces of its own") {
        let pages: Vec<_> = Page::all().into_iter().filter(|page| !page.code("sh").is_empty()).collect();
        assert!(!pages.is_empty());
        thread::scope(|scope| {
            for page in &pages {
                thread::Builder::new()
                    .name(page.path.display().to_string())
                    .spawn_scoped(scope, || follow(page))
                    .unwrap();
            }
        });
    }
}

/// The samples have fixed ports and leave servers running, so each page gets namespaces that end with its shell.
fn isolation() -> impl Iterator<Item = &'static str> {
    let user = (!geteuid().is_root()).then_some("--map-root-user");
    ["--net", "--pid", "--mount-proc", "--kill-child"].into_iter().chain(user)
}

/// Types a page's commands into one shell, which fails at the first that does.
fn follow(page: &Page) {
    let (commands, scratch) = (page.code("sh").concat().replace("# in one terminal", "&"), Scratch::new());
    let mentions = |program: &&str| commands.split([' ', '\n', '(']).any(|word| word == *program);
    if !needs(&LOADS.into_iter().chain(OTHER_PROGRAMS).filter(mentions).collect::<Vec<_>>()) {
        return;
    }
    for (name, source) in commands.split_whitespace().filter(|word| word.ends_with(".c")).zip(page.code("c")) {
        scratch.write(name, source);
    }
    let proof = if LOADS.iter().any(mentions) { "has_ring_bytes" } else { "" };
    let script = format!("{PRELUDE}{}{proof}", commands.replace(" &\n", " & started\n"));
    let folder = Path::new(TOLLFREE).parent().unwrap().display();
    run(plain("unshare")
        .args(isolation())
        .args(["sh", "-euxc", &script])
        .current_dir(scratch.root())
        .env("HOME", scratch.root())
        .env("TMPDIR", scratch.root())
        .env("PATH", format!("{folder}:{}:/usr/sbin", env::var("PATH").unwrap())));
}
