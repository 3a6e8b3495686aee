//! The headers compile alone, and agree with the library.

use std::collections::BTreeSet;

use crate::support::{FFI, STRICT, needs, plain, run};

const HEADER: &str =
    concat!(include_str!("../../../ffi/include/tollfree.h"), include_str!("../../../ffi/include/tollfree_job.h"));
const REFUSALS: &str = concat!(include_str!("sources/arguments.c"), include_str!("sources/job.c"));

/// Each function's name, and whether it takes arguments.
fn functions() -> impl Iterator<Item = (&'static str, bool)> {
    let is_declaration = |line: &&str| line.starts_with(char::is_lowercase) && line.contains('(');
    let declarations = HEADER.lines().filter(is_declaration).filter(|line| !line.starts_with("typedef"));
    declarations
        .map(|line| (line.split('(').next().unwrap().rsplit([' ', '*']).next().unwrap(), !line.ends_with("(void);")))
}

#[test]
fn it_compiles_cleanly_as_c11_and_cpp17() {
    if needs(&["cc", "c++"]) {
        // It includes the other first.
        let header = format!("{FFI}/include/tollfree_job.h");
        for (compiler, options) in
            [("cc", ["-xc", "-std=c11", "-Wstrict-prototypes"]), ("c++", ["-xc++", "-std=c++17", "-Wold-style-cast"])]
        {
            run(plain(compiler).args(options).args(STRICT).args(["-fsyntax-only", "-include", &header, &header]));
        }
    }
}

#[test]
fn it_declares_exactly_the_versioned_exports() {
    let exports = include_str!("../../../ffi/exports.txt").lines();
    let versioned: BTreeSet<_> = exports.filter_map(|line| Some(line.split_once("@@TOLLFREE_")?.0)).collect();
    assert_eq!(functions().map(|(name, _)| name).collect::<BTreeSet<_>>(), versioned);
}

#[test]
fn every_function_that_takes_arguments_is_given_bad_ones() {
    let refusals = ["NO(", "NO_HANDLE(", "FAILS(", "GIVES_NULL("];
    for (name, _) in functions().filter(|&(_, takes_arguments)| takes_arguments) {
        let is_refused = |check| REFUSALS.contains(&format!("{check}{name}("));
        assert!(refusals.into_iter().any(is_refused), "arguments.c and job.c leave out {name}");
    }
}
