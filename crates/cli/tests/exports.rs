//! The names that `libtollfree.so` takes over in a program, and those that it asks of it.

mod support;

use std::collections::{BTreeMap, BTreeSet};

use support::{TOLLFREE, launched, needs, plain, run};

/// What a library that lives in someone else's process must never do of its own accord.
const FORBIDDEN: [(&str, &str); 6] = [
    ("use the program's stdio", "printf fprintf vfprintf __printf_chk __fprintf_chk puts fputs fwrite fflush perror"),
    ("end or signal the program", "exit quick_exit raise kill pthread_kill pthread_exit alarm setitimer"),
    ("run the program's fork handlers", "fork daemon"),
    ("change the environment", "setenv putenv unsetenv clearenv setlocale"),
    ("load other libraries", "dlopen dlmopen getaddrinfo getpwuid getpwuid_r iconv_open"),
    ("allocate on a thread's first call", "pthread_key_create pthread_setspecific __cxa_thread_atexit_impl"),
];

/// The imports that fibers, their threads, the fabric and starting nodes need. Only the C API, and calls that a fiber
/// has redirected, may lead to them.
const FOR_THE_C_API: [&str; 8] = [
    "raise",
    "pthread_key_create",
    "pthread_setspecific",
    "__cxa_thread_atexit_impl",
    "dlopen",
    "fprintf",
    "fork",
    "kill",
];

fn library() -> String {
    run(launched("printenv").arg("LD_PRELOAD").env_remove("LD_PRELOAD")).trim_end().into()
}

/// The library's dynamic symbols that an option of `nm` selects, with their versions.
fn symbols(selection: &str) -> BTreeSet<String> {
    let listing = run(plain("nm").args(["-D", "--portability", "--with-symbol-versions", selection, &library()]));
    listing.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

fn without_version(name: &str) -> &str {
    name.split(['@', '+']).next().unwrap()
}

/// The functions and imports that `roots` call or take the address of, however indirectly. Calls through tables of
/// pointers are not followed, nor is redirection, which a fiber must ask for.
fn reached<'a>(disassembly: &'a str, roots: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
    let (mut mentions, mut function) = (BTreeMap::<_, Vec<_>>::new(), "");
    for line in disassembly.lines() {
        let Some((_, name)) = line.rsplit_once('<') else { continue };
        match name.strip_suffix(">:") {
            Some(name) => function = without_version(name),
            None => mentions.entry(function).or_default().push(without_version(name.trim_end_matches('>'))),
        }
    }
    let (mut found, mut to_visit) = (BTreeSet::new(), Vec::from_iter(roots));
    while let Some(name) = to_visit.pop() {
        if !name.contains("redirect") && found.insert(name) {
            to_visit.extend(mentions.get(name).into_iter().flatten());
        }
    }
    found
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

/// A name with no version stands in for every version of libc's, so those must all be one function.
#[test]
fn it_takes_no_bare_name_whose_versions_differ_in_libc() {
    if needs(&["nm", "cc"]) {
        let libc = run(plain("cc").arg("-print-file-name=libc.so.6"));
        let listing = run(plain("nm").args(["-D", "--portability", "--defined-only", libc.trim_end()]));
        let mut addresses = BTreeMap::<_, BTreeSet<_>>::new();
        for words in listing.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
            addresses.entry(without_version(words[0])).or_default().insert(words[2]);
        }
        let differs = |name: &str| addresses.get(name).is_some_and(|found| found.len() > 1);
        assert!(differs("posix_spawn"), "libc was misread");
        let found: Vec<_> = symbols("--defined-only").into_iter().filter(|name| differs(name)).collect();
        assert!(found.is_empty(), "it merges the versions of {found:?}");
    }
}

/// `run` takes it for granted that its own loader can load the library.
#[test]
fn it_needs_no_newer_glibc_than_the_command() {
    if needs(&["nm"]) {
        let newest = |file: &str| {
            let listing =
                run(plain("nm").args(["-D", "--portability", "--undefined-only", "--with-symbol-versions", file]));
            let minor = |line: &str| line.split_once("@GLIBC_2.")?.1.split(['.', ' ']).next()?.parse::<u32>().ok();
            listing.lines().filter_map(minor).max().unwrap()
        };
        assert!(newest(&library()) <= newest(TOLLFREE));
    }
}

#[test]
fn it_imports_nothing_that_it_must_not_call() {
    if needs(&["nm"]) {
        let imported = symbols("--undefined-only");
        let imported: BTreeSet<_> = imported.iter().map(|name| without_version(name)).collect();
        assert!(imported.contains("dlsym"), "these are not its imports: {imported:?}");
        for (harm, names) in FORBIDDEN {
            let found: Vec<_> =
                names.split(' ').filter(|name| imported.contains(name) && !FOR_THE_C_API.contains(name)).collect();
            assert!(found.is_empty(), "it imports {found:?}, which would {harm}");
        }
    }
}

#[test]
fn only_the_c_api_leads_to_the_imports_of_fibers() {
    if needs(&["nm", "objdump"]) {
        let code = run(plain("objdump").args(["--disassemble", "--no-show-raw-insn", &library()]));
        let exports = symbols("--defined-only");
        let (api, wrappers): (Vec<_>, Vec<_>) = exports.iter().partition(|name| name.contains("@TOLLFREE_"));
        // The wrappers' own crates have the constructor and the signal trampoline, which no export leads to.
        let labels = code.lines().filter_map(|line| Some(line.strip_suffix(">:")?.rsplit_once('<')?.1));
        let roots = labels
            .filter(|name| name.contains("tollfree_preload") || name.contains("tollfree_process"))
            .chain(wrappers.iter().map(|name| without_version(name)));
        let (unasked, asked) = (reached(&code, roots), reached(&code, api.iter().map(|name| without_version(name))));
        assert!(unasked.contains("dlsym") && asked.contains("__cxa_thread_atexit_impl"), "the code was misread");
        let found: Vec<_> = FOR_THE_C_API.into_iter().filter(|name| unasked.contains(name)).collect();
        assert!(found.is_empty(), "a wrapper or the constructor leads to {found:?}");
    }
}
