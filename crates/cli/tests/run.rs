//! `tollfree run` changes a few variables and nothing else.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

const TOLLFREE: &str = env!("CARGO_BIN_EXE_tollfree");

/// A command with a known environment.
fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env_clear().env("PATH", "/usr/bin:/bin").env("TMPDIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

fn run(words: &[&str]) -> Command {
    command(&[&[TOLLFREE, "run"], words].concat())
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn assert_refused(command: &mut Command, status: i32, words: &[&str]) {
    let Output { status: found, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert_eq!(found.code(), Some(status), "{message}");
    assert!(stdout.is_empty() && words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn the_program_has_the_library_mapped() {
    assert!(printed(&mut run(&["--", "cat", "/proc/self/maps"])).contains("/libtollfree"));
}

#[test]
fn the_program_takes_over_the_pid_and_the_status() {
    let child = run(&["--", "sh", "-c", "echo $$; exit 42"]).stdout(Stdio::piped()).spawn().unwrap();
    let pid = child.id();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.stdout, output.status.code()), (format!("{pid}\n").into_bytes(), Some(42)));
    assert_eq!(run(&["--", "sh", "-c", "kill $$"]).status().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn arguments_after_the_program_are_its_own() {
    for separator in [&["--"][..], &[]] {
        let mut launch = run(separator);
        launch.args(["printf", "%s|", "--only", "--", "", "--help"]).arg(OsStr::from_bytes(b"\xff"));
        assert_eq!(launch.output().unwrap().stdout, b"--only|--||--help|\xff|");
    }
}

#[test]
fn a_program_that_cannot_start_gives_the_statuses_of_env() {
    assert_refused(&mut run(&["--", "no-such-program"]), 127, &["'no-such-program'", "No such file"]);
    assert_refused(&mut run(&["--", ""]), 127, &["''"]);
    assert_refused(&mut run(&["--", "/"]), 126, &["'/'", "Permission denied"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    assert_refused(run(&["--"]).arg(file.path()), 126, &["Permission denied"]);
}

#[test]
fn a_bad_option_gives_125_and_the_fix() {
    assert_refused(&mut run(&[]), 125, &["PROGRAM"]);
    assert_refused(&mut run(&["--onyl", "80", "true"]), 125, &["--onyl", "--only"]);
    for (option, value, fix) in [
        ("--only", "redis.sock", "starts with / or ./"),
        ("--only", "6379,5432", "repeat the option"),
        ("--except", "70000", "1 to 65535"),
        ("--spin", "never", "auto or off"),
        ("--promote-after", "-1", "whole number"),
        ("--max-memory", "1,5G", "1.5G"),
    ] {
        assert_refused(&mut run(&[option, value, "--", "echo"]), 125, &[option, value, fix]);
    }
}

#[test]
fn a_bad_inherited_variable_is_refused_unless_an_option_replaces_it() {
    assert_refused(run(&["echo"]).env("TOLLFREE_SPIN", "never"), 125, &["TOLLFREE_SPIN", "never", "auto or off"]);
    assert_eq!(printed(run(&["--spin=off", "printenv", "TOLLFREE_SPIN"]).env("TOLLFREE_SPIN", "never")), "off\n");
}

#[test]
fn help_is_not_a_failure() {
    assert!(printed(&mut run(&["--help"])).contains("--max-memory"));
}

#[test]
fn options_become_variables_and_nothing_else_changes() {
    let added = |options: &[&str]| -> Vec<String> {
        let (before, after) = (printed(&mut command(&["env"])), printed(run(options).arg("env")));
        let rest = after.strip_prefix(&before).unwrap().lines();
        let always = ["LD_PRELOAD=", "TOLLFREE_SECCOMP_FILTERS="];
        rest.filter(|line| !always.iter().any(|name| line.starts_with(name))).map(String::from).collect()
    };
    assert_eq!(added(&[]), [""; 0]);
    assert_eq!(
        added(&["--only=80", "--only=/a,b", "--except=@x", "--spin=OFF", "--promote-after=7", "--max-memory=1 KB"]),
        [
            r"TOLLFREE_ONLY=80,/a\,b",
            "TOLLFREE_EXCEPT=@x",
            "TOLLFREE_SPIN=off",
            "TOLLFREE_PROMOTE_AFTER=7",
            "TOLLFREE_MAX_MEMORY=1024"
        ]
    );
}

#[test]
fn a_unix_path_need_not_be_utf8() {
    let output = run(&["--only"]).arg(OsStr::from_bytes(b"/\xff")).args(["printenv", "TOLLFREE_ONLY"]).output();
    assert_eq!(output.unwrap().stdout, b"/\xff\n");
}

#[test]
fn other_preloads_stay_in_front_and_nesting_adds_nothing() {
    let alone = printed(&mut run(&["printenv", "LD_PRELOAD"]));
    let mut nested = run(&[TOLLFREE, "run", "printenv", "LD_PRELOAD"]);
    assert_eq!(printed(nested.env("LD_PRELOAD", "libm.so.6 libc.so.6")), format!("libm.so.6:libc.so.6:{alone}"));
}

#[test]
fn another_build_of_the_library_is_replaced() {
    let mut launch = run(&["printenv", "LD_PRELOAD"]);
    let alone = printed(&mut launch);
    let output = launch.env("LD_PRELOAD", "/gone/libtollfree.so:/gone/libtollfree-0.0.1-ab.so").output().unwrap();
    assert_eq!(output.stdout, alone.as_bytes());
}

#[test]
fn the_program_gets_the_signal_dispositions_and_mask_that_the_launcher_got() {
    let states = ["--default-signal", "--ignore-signal=PIPE,HUP,SEGV", "--block-signal=PIPE,USR1"].map(|given| {
        let show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"];
        let direct = printed(command(&["env", given]).args(show));
        assert_eq!(printed(command(&["env", given, TOLLFREE, "run"]).args(show)), direct, "{given}");
        direct
    });
    assert!(states[0] != states[1] && states[0] != states[2]);
}

#[test]
fn the_program_gets_the_descriptors_that_the_launcher_got() {
    let open_as_status = "s=0; for n in 0 1 2 3 4; do [ -e /proc/self/fd/$n ] && s=$((s | 1 << n)); done; exit $s";
    for (redirections, open) in [("", 0b111), ("<&-", 0b110), (">&- 4</dev/null", 0b10101), ("<&- >&- 2>&-", 0)] {
        let script = format!(r#"exec "$@" 3<&- 4<&- {redirections}"#);
        let output = command(&["sh", "-c", &script, "sh", TOLLFREE, "run", "sh", "-c", open_as_status]).output();
        assert_eq!(output.unwrap().status.code(), Some(open), "{redirections}");
    }
}
