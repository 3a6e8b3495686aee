//! Programs whose loader cannot use the library, or cannot reach it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Scratch, launched, needs, needs_root, needs_that, plain, run};
use crate::{ENTERED, LEFT_OUT, assert_prints, build, executable, library, promoted, quietly};

const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

#[test]
fn a_musl_program_is_promoted_also_as_an_interpreter() {
    if needs(&["musl-gcc"]) {
        let files = Scratch::new();
        let mut program = build(&files, "report", "report.c", &["musl-gcc"]);
        assert_prints(&program, ENTERED);
        assert_prints(&executable(&files, "by-env", format!("#!/usr/bin/env {}\n", program.display())), ENTERED);
        assert_prints(&executable(&files, "bare", format!("exec {}\n", program.display())), ENTERED);
        for name in ["first", "second", "third"] {
            program = executable(&files, name, format!("#! {} -x\n", program.display()));
            assert_prints(&program, ENTERED);
        }
    }
}

#[test]
fn scripts_keep_the_library() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = build(&files, "report", "report.c", &["cc"]);
        assert_prints(&executable(&files, "script", format!("#!{}", program.display())), &promoted());
        assert_prints(&executable(&files, "bare", format!("exec {}\n", program.display())), &promoted());
    }
}

#[test]
fn a_32_bit_program_starts() {
    if needs(&["cc"]) && needs_that(Path::new("/usr/lib32/crt1.o").exists(), "gcc-multilib") {
        let files = Scratch::new();
        assert_prints(&build(&files, "report", "report.c", &["cc", "-m32"]), LEFT_OUT);
    }
}

/// Overwrites each `old` in a file's bytes with `new`, from `skip` bytes in.
fn overwrite(bytes: &mut [u8], old: &[u8], skip: usize, new: &[u8]) {
    let places: Vec<_> = (0..bytes.len()).filter(|&place| bytes[place..].starts_with(old)).collect();
    assert!(!places.is_empty(), "there is no {}", old.escape_ascii());
    places.into_iter().for_each(|place| bytes[place + skip..][..new.len()].copy_from_slice(new));
}

/// A program with a glibc of its own, which is a copy of the system's. An old one says that it is 2.16, and lacks the
/// symbol version of 2.17.
fn with_own_glibc(files: &Scratch, is_old: bool) -> PathBuf {
    let system_libc = run(plain("cc").arg("-print-file-name=libc.so.6"));
    let (mut loader, mut libc) = (fs::read(LOADER).unwrap(), fs::read(system_libc.trim_end()).unwrap());
    // This byte of padding makes it another build.
    loader[libc::EI_NIDENT - 1] = 1;
    if is_old {
        overwrite(&mut loader, b"release version 2.", "release version 2.".len(), b"16");
        overwrite(&mut libc, b"GLIBC_2.17\0", 0, b"ABSENT");
    }
    files.write("libc.so.6", libc);
    let linking = format!("-Wl,-rpath,$ORIGIN,--dynamic-linker,{}", executable(files, "ld.so", loader).display());
    build(files, "report", "report.c", &["cc", &linking])
}

#[test]
fn a_program_on_an_older_glibc_gets_the_image() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = with_own_glibc(&files, true);
        assert!(!plain(&program).env("LD_PRELOAD", library()).output().unwrap().status.success());
        assert_prints(&program, ENTERED);
        assert_eq!(quietly(launched(files.path("ld.so")).arg(&program)), ENTERED);
    }
}

#[test]
fn a_program_on_another_glibc_that_is_new_enough_is_promoted() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = with_own_glibc(&files, false);
        assert_prints(&program, &promoted());
        assert_eq!(quietly(launched(files.path("ld.so")).arg(&program)), promoted());
    }
}

#[test]
fn a_child_that_cannot_load_the_file_starts() {
    if needs(&["cc", "unshare", "setpriv", "chroot"]) && needs_root() {
        let files = Scratch::new();
        let program = build(&files, "report", "report.c", &["cc"]);
        let prepare = r#"mkdir -p own root && mount -t tmpfs tmpfs own && cp "$0" own/libtollfree.so
            export LD_PRELOAD=$PWD/own/libtollfree.so; exec sh -ec "$1" "$2""#;
        for script in [
            r#"rm "$LD_PRELOAD"; "$0""#,
            r#"mount -o remount,noexec own; "$0""#,
            r#"chmod 700 own; setpriv --reuid=65534 --regid=65534 --clear-groups "$0""#,
            r#"mount --bind / root; chroot root "$0""#,
        ] {
            let mut command = plain("unshare");
            command.args(["-m", "sh", "-ec", prepare, &library(), script]).arg(&program);
            assert_eq!(quietly(command.current_dir(files.root())), LEFT_OUT, "{script}");
        }
    }
}
