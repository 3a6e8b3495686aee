//! The ways in which the library comes into a process.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build;
use crate::support::{Scratch, launched, needs, plain, run};

/// Checks what `copies.c` prints: that `library` is its only copy, and what became of its redirection.
#[track_caller]
fn assert_uses(command: &mut Command, library: &Path, redirection: &str) {
    let maps = run(command);
    let paths = maps.lines().filter(|line| line.contains("/libtollfree")).map(|line| &line[line.find('/').unwrap()..]);
    assert_eq!(paths.map(Path::new).collect::<BTreeSet<_>>(), [library].into());
    assert_eq!(maps.lines().next(), Some(redirection));
}

fn preloaded() -> PathBuf {
    run(launched("printenv").arg("LD_PRELOAD").env_remove("LD_PRELOAD")).trim_end().into()
}

#[test]
fn a_linked_program_asks_for_the_soname_and_the_version() {
    if needs(&["cc", "readelf"]) {
        let program = build("copies.c", &[]);
        let needs = run(plain("readelf").args(["--dynamic", "--version-info"]).arg(program.as_ref()));
        assert!(needs.contains("[libtollfree.so.1]") && needs.contains("TOLLFREE_1.0"), "{needs}");
    }
}

#[test]
fn a_linked_program_under_run_has_only_the_preloaded_copy() {
    if needs(&["cc"]) {
        let program = build("copies.c", &[]);
        assert_uses(&mut plain(&program), &program.library(), "redirected");
        assert_uses(&mut launched(&program), &preloaded(), "redirected");
    }
}

#[test]
fn it_works_behind_another_library_that_is_linked_or_opened() {
    if needs(&["cc"]) {
        let (inner, scratch) = (build("copies.c", &["-shared", "-fPIC", "-Dmain=inner_main"]), Scratch::new());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c_api/sources/loader.c");
        let compile = |name| {
            let mut command = plain("cc");
            command.args([source, "-ldl", "-o"]).arg(scratch.path(name));
            command
        };
        run(&mut compile("opens"));
        assert_uses(plain(scratch.path("opens")).arg(inner.as_ref()), &inner.library(), "refused");
        assert_uses(launched(scratch.path("opens")).arg(inner.as_ref()), &preloaded(), "redirected");
        run(compile("links").arg("-Wl,--no-as-needed").arg(inner.as_ref()));
        assert_uses(&mut launched(scratch.path("links")), &preloaded(), "redirected");
        assert_uses(&mut plain(scratch.path("links")), &inner.library(), "refused");
    }
}

#[test]
fn a_program_that_never_calls_it_gets_no_heap_and_no_thread() {
    if needs(&["cc"]) {
        let program = build("idle.c", &[]);
        assert_eq!(run(&mut launched(&program)), "0 bytes, 1 thread\n");
    }
}
