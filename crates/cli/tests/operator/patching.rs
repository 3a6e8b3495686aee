//! Patching libc beside other libraries, under a debugger, and where code may not be written.

use std::path::PathBuf;
use std::process::Command;

use crate::scene::{diagnose, source};
use crate::support::{Process, Scratch, TOLLFREE, launched, needs, plain, run};

const PROMOTED: &str = "in the kernel 0, seen 0";
const IN_THE_KERNEL: &str = "in the kernel 5, seen 0";

fn build(files: &Scratch, name: &str, options: &[&str]) -> PathBuf {
    let built = files.path(name);
    run(plain("cc").args(["-Wall", "-o"]).arg(&built).arg(source(&format!("{name}.c"))).args(options));
    built
}

/// The launched program, with these ways of changing its code refused.
fn protected(files: &Scratch, refused: &[&str]) -> Command {
    let mut command = Command::new(build(files, "protect", &[]));
    command.args(refused).args(["--", TOLLFREE, "run", "--"]).arg(build(files, "round_trips", &[]));
    command
}

#[test]
fn either_way_of_writing_code_is_enough() {
    if needs(&["cc"]) {
        for refused in ["mprotect", "mem"] {
            assert_eq!(run(&mut protected(&Scratch::new(), &[refused])).trim_end(), PROMOTED, "without {refused}");
        }
    }
}

#[test]
fn a_program_whose_code_cannot_be_written_stays_in_the_kernel_and_the_doctor_says_why() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let mut program = Process::start(protected(&files, &["mprotect", "mem"]).arg("wait"));
        assert_eq!(program.line(), IN_THE_KERNEL);
        let (status, evidence) = diagnose(program.pid(), "unpatched");
        assert!(status == 1 && evidence.contains("/proc/self/mem"), "{evidence}");
        assert_eq!(program.errors(), "");
    }
}

#[test]
fn another_preloaded_library_sees_each_call_once_and_may_start_a_thread_first() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let (beside, program) = (build(&files, "beside", &["-shared", "-fPIC"]), build(&files, "round_trips", &[]));
        for order in [r#""$LD_PRELOAD $0""#, r#""$0 $LD_PRELOAD""#] {
            let script = format!(r#"LD_PRELOAD={order} exec "$1""#);
            let output = run(launched("sh").args(["-c", &script]).args([&beside, &program]));
            assert_eq!(output.trim_end(), "in the kernel 0, seen 1000", "{order}");
        }
    }
}

#[test]
fn sanitizers_see_no_fault_in_a_promoted_program() {
    if needs(&["cc"]) {
        for sanitizer in ["-fsanitize=address", "-fsanitize=leak", "-fsanitize=undefined"] {
            let files = Scratch::new();
            assert_eq!(
                run(&mut launched(build(&files, "round_trips", &[sanitizer]))).trim_end(),
                PROMOTED,
                "{sanitizer}"
            );
        }
    }
}

#[test]
fn a_debugger_stops_in_libc_whenever_it_sets_its_breakpoint() {
    if needs(&["cc", "gdb"]) {
        let files = Scratch::new();
        let program = build(&files, "round_trips", &[]);
        let debug = |steps: &[&str]| {
            let mut gdb = plain("gdb");
            gdb.args(["-batch", "-nx", "-ex", "set breakpoint pending on", "-ex", "set startup-with-shell on"]);
            gdb.args(["-ex", &format!("set exec-wrapper {TOLLFREE} run --")]);
            steps.iter().chain(&["backtrace", "delete", "continue"]).for_each(|step| _ = gdb.args(["-ex", step]));
            String::from_utf8(gdb.arg(&program).output().unwrap().stdout).unwrap()
        };
        let late = debug(&["break main", "run", "break socketpair", "continue"]);
        let early = debug(&["break socketpair", "run"]);
        for (output, route) in [(late, PROMOTED), (early, IN_THE_KERNEL)] {
            let parts = ["socketpair", "in main ()", route, "exited normally"];
            assert!(parts.iter().all(|part| output.contains(part)), "{output}");
        }
    }
}
