//! The names that `libtollfree.so` takes over in a program, and those that it asks of it.

mod support;

use std::collections::BTreeSet;

use support::{launched, needs, plain, run};

/// What a library that lives in someone else's process must never do of its own accord.
const FORBIDDEN: [(&str, &str); 6] = [
    ("use the program's stdio", "printf fprintf vfprintf __printf_chk __fprintf_chk puts fputs fwrite fflush perror"),
    ("end or signal the program", "exit quick_exit raise kill pthread_kill pthread_exit alarm setitimer"),
    ("run the program's fork handlers", "fork daemon"),
    ("change the environment", "setenv putenv unsetenv clearenv setlocale"),
    ("load other libraries", "dlopen dlmopen getaddrinfo getpwuid getpwuid_r iconv_open"),
    ("allocate on a thread's first call", "pthread_key_create pthread_setspecific __cxa_thread_atexit_impl"),
];

/// The library's dynamic symbols that an option of `nm` selects, without their versions.
fn symbols(selection: &str) -> BTreeSet<String> {
    let library = run(launched("printenv").arg("LD_PRELOAD").env_remove("LD_PRELOAD"));
    let listing = run(plain("nm").args(["-D", "--portability", selection, library.trim_end()]));
    listing.lines().filter_map(|line| line.split([' ', '@']).next()).map(String::from).collect()
}

#[test]
fn it_defines_exactly_the_listed_names() {
    if needs(&["nm"]) {
        let listed: BTreeSet<_> = include_str!("../../ffi/exports.txt").lines().map(String::from).collect();
        let defined = symbols("--defined-only");
        let (unlisted, missing) = (&defined - &listed, &listed - &defined);
        assert!(listed == defined, "crates/ffi/exports.txt lacks {unlisted:?}, and the library lacks {missing:?}");
    }
}

#[test]
fn it_imports_nothing_that_it_must_not_call() {
    if needs(&["nm"]) {
        let imported = symbols("--undefined-only");
        assert!(imported.contains("dlsym"), "these are not its imports: {imported:?}");
        for (harm, names) in FORBIDDEN {
            let found: Vec<_> = names.split(' ').filter(|&name| imported.contains(name)).collect();
            assert!(found.is_empty(), "it imports {found:?}, which would {harm}");
        }
    }
}
