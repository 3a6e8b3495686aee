//! `tollfree doctor` on programs that are hard to enter, as files and as processes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use crate::scene::{attempt, diagnose, json, refusing};
use crate::support::{Process, Scratch, TOLLFREE, launched, needs, needs_root, plain, run};

const ECHO_C: &str = "#include <unistd.h>\nint main(void) { char c; while (read(0, &c, 1) == 1) write(1, &c, 1); }";
const ECHO_GO: &str = "package main\nimport (\"io\"; \"os\")\nfunc main() { io.Copy(os.Stdout, os.Stdin) }";

fn build(files: &Scratch, compiler: &[&str], name: &str, text: &str) -> PathBuf {
    run(plain(compiler[0])
        .args(&compiler[1..])
        .args(["-o", "program"])
        .arg(files.write(name, text))
        .current_dir(files.root()));
    files.path("program")
}

#[track_caller]
fn assert_no_gain(program: &PathBuf, cause: &str) {
    assert_eq!(diagnose(program.display(), cause).0, 1);
    let mut process = Process::start(&mut launched(program));
    process.ask("started");
    assert_eq!(diagnose(process.pid(), cause).0, 1);
}

#[track_caller]
fn assert_unknown(program: &PathBuf) {
    let mut process = Process::start(&mut launched(program));
    process.ask("started");
    for subject in [program.display().to_string(), process.pid().to_string()] {
        let (status, output, _) = attempt(&["doctor", &subject, "--json", "--for", "10ms"]);
        assert_eq!((status, &json(&output)["verdict"]), (0, &"unknown".into()), "{output}");
    }
}

#[test]
fn static_musl_and_go_programs_have_nothing_in_the_way() {
    if needs(&["cc", "musl-gcc", "go"]) {
        let files = Scratch::new();
        assert_unknown(&build(&files, &["cc", "-static"], "echo.c", ECHO_C));
        assert_unknown(&build(&files, &["musl-gcc"], "echo.c", ECHO_C));
        assert_unknown(&build(&files, &["go", "build"], "echo.go", ECHO_GO));
    }
}

#[test]
fn a_static_program_and_its_script_where_ptrace_is_refused() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = build(&files, &["cc", "-static"], "echo.c", ECHO_C);
        let script = files.write("script", format!("#!/usr/bin/env -S A=b {}\n", program.display()));
        for subject in [&program, &script] {
            let output = refusing("ptrace", &files).arg("doctor").arg(subject).output().unwrap();
            let report = String::from_utf8(output.stdout).unwrap();
            assert!(report.contains("ptrace-refused: ") && report.contains("/program has no glibc"), "{report}");
        }
        let mut process = Process::start(refusing("ptrace", &files).arg("run").arg(&program));
        process.ask("started");
        assert_eq!(diagnose(process.pid(), "ptrace-refused").0, 1);
    }
}

#[test]
fn a_program_whose_code_has_no_room_for_a_jump() {
    if needs(&["cc"]) {
        // A branch lands on the instruction, and another directly after it.
        let cramped = r#"asm("mov %rdi, %rax; mov %rsi, %rdi; jz 1f; jc 2f; xor %eax, %eax; 1: syscall; 2: ret");"#;
        for compiler in [&["cc"][..], &["cc", "-static"]] {
            let files = Scratch::new();
            assert_no_gain(&build(&files, compiler, "echo.c", &format!("{cramped}\n{ECHO_C}")), "unpatched");
        }
    }
}

#[test]
fn a_setuid_program() {
    if needs(&["cc"]) && needs_root() {
        let files = Scratch::new();
        for compiler in [&["cc"][..], &["cc", "-static"]] {
            let program = build(&files, compiler, "echo.c", ECHO_C);
            chown(&program, Some(65534), None).unwrap();
            fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
            assert_no_gain(&program, "setuid");
        }
    }
}

#[test]
fn a_setuid_program_that_loads_the_library_ignores_the_variables() {
    if needs(&["cc"]) && needs_root() {
        let (files, library) = (Scratch::new(), run(launched("printenv").arg("LD_PRELOAD")));
        fs::copy(library.trim_end(), files.path("libtollfree.so.1")).unwrap();
        let linking = format!("-Wl,--no-as-needed,-rpath,{}", files.root().display());
        let program = build(&files, &["cc", &linking, "libtollfree.so.1"], "echo.c", ECHO_C);
        let complaint = || plain(&program).env("TOLLFREE_SPIN", "nonsense").output().unwrap().stderr;
        assert!(String::from_utf8(complaint()).unwrap().contains("TOLLFREE_SPIN"));
        chown(&program, Some(65534), None).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
        assert_eq!(complaint(), b"");
    }
}

#[test]
fn an_ordinary_program_is_not_approved_unseen_and_cannot_gain_if_netlink_is_refused_here() {
    let (status, output, _) = attempt(&["doctor", "cat", "--json"]);
    assert_eq!((status, &json(&output)["verdict"]), (0, &"unknown".into()));
    if needs(&["cc"]) {
        let output = refusing("netlink", &Scratch::new()).args(["doctor", "cat"]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stdout).unwrap().contains("netlink-refused: sock_diag cannot be opened"));
    }
}

#[test]
fn what_is_no_program_is_an_error() {
    let files = Scratch::new();
    let (text, cut) = (files.write("text", "hello"), files.write("loop", "#!/nonexistent\n"));
    for (subject, message) in [
        ("no-such-program-anywhere".into(), "not in PATH"),
        (files.root().to_owned(), "not a file"),
        (text, "neither an ELF program nor a script"),
        (cut, "its interpreter"),
    ] {
        let (status, _, complaint) = attempt(&[PathBuf::from("doctor"), subject]);
        assert!(status == 125 && complaint.contains(message), "{complaint}");
    }
}

#[test]
fn a_small_quota_is_found_at_the_end_of_a_long_list_of_groups() {
    if needs(&["unshare"]) && needs_root() {
        let (files, pod) = (Scratch::new(), format!("/kubepods/burstable/pod{}", "0".repeat(200)));
        let others: String = (2..30).map(|number| format!("{number}:other{number}:{pod}\n")).collect();
        let groups = files.write("cgroup", format!("{others}1:cpu,cpuacct:{pod}\n"));
        let script = r#"mount --bind "$1" /proc/$$/cgroup; mount -t tmpfs tmpfs /sys/fs/cgroup
            mkdir -p "/sys/fs/cgroup/cpu$2"; cd "/sys/fs/cgroup/cpu$2"
            echo 50000 >cpu.cfs_quota_us; echo 100000 >cpu.cfs_period_us; exec "$0" doctor cat"#;
        let output = run(plain("unshare").args(["-m", "sh", "-ec", script, TOLLFREE]).arg(groups).arg(pod));
        assert!(output.contains("small-quota"), "{output}");
    }
}

#[test]
fn a_command_that_starts_a_server_elsewhere() {
    if needs(&["pg_ctlcluster"]) {
        let (status, evidence) = diagnose("pg_ctlcluster", "indirect-start");
        assert!(status == 1 && evidence.contains("empties the environment"), "{evidence}");
    }
}
