//! Programs under sanitizers and debuggers.

use crate::support::{Scratch, launched, needs, plain, run};
use crate::{assert_prints, build, preloaded, promoted, quietly};

#[test]
fn a_program_with_address_sanitizer_is_promoted() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = build(&files, "report", "report.c", &["cc", "-fsanitize=address"]);
        assert_prints(&program, &promoted());
        assert_eq!(quietly(preloaded(&program).env("ASAN_OPTIONS", "detect_leaks=1")), promoted());
        assert_eq!(quietly(launched(&program).env("ASAN_OPTIONS", "verify_asan_link_order=1")), promoted());
        let program = build(&files, "report", "report.c", &["cc", "-fsanitize=address", "-DOWN_ASAN_OPTIONS"]);
        assert_prints(&program, &promoted());
    }
}

#[test]
fn address_sanitizer_keeps_the_users_options_and_its_checks_of_system_calls() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let overflow = "#include <stdlib.h>\n#include <unistd.h>\nint main(int n) { write(1, calloc(1, 4), n + 4); }";
        files.write("overflow.c", overflow);
        run(plain("cc").args(["-w", "-fsanitize=address", "-o", "overflow", "overflow.c"]).current_dir(files.root()));
        let output = launched("env").arg("ASAN_OPTIONS=exitcode=77").arg(files.path("overflow")).output().unwrap();
        assert_eq!(output.status.code(), Some(77), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("heap-buffer-overflow"), "{output:?}");
    }
}

#[test]
fn a_program_with_leak_sanitizer_is_promoted() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        assert_prints(&build(&files, "report", "report.c", &["cc", "-fsanitize=leak"]), &promoted());
    }
}

#[test]
fn thread_sanitizer_sees_the_order_that_a_socket_gives() {
    if needs(&["cc", "setarch"]) {
        let files = Scratch::new();
        let program = build(&files, "ordered", "ordered.c", &["cc", "-fsanitize=thread"]);
        // Older runtimes cannot cope with the address randomisation of newer kernels.
        let start = |arguments: [&str; 2]| {
            let mut command = launched("setarch");
            command.arg("-R").arg(&program).args(arguments);
            command
        };
        for calls in ["read", "recv", "readv", "recvmsg"] {
            for wait in ["block", "poll", "select", "epoll"] {
                assert_eq!(quietly(&mut start([calls, wait])), "2000 ring\n", "{calls} {wait}");
            }
        }
        let output = start(["read", "race"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("data race"), "{output:?}");
    }
}

#[test]
fn a_bad_buffer_fails_under_a_sanitizer_which_still_reports_the_programs_own_fault() {
    if needs(&["cc", "setarch"]) {
        let files = Scratch::new();
        for sanitizer in ["-fsanitize=address", "-fsanitize=thread"] {
            let program = build(&files, "faults", "faults.c", &["cc", sanitizer]);
            let output = launched("setarch").arg("-R").arg(program).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), "EFAULT EFAULT ring\n", "{output:?}");
            assert!(String::from_utf8_lossy(&output.stderr).contains("Sanitizer: SEGV"), "{output:?}");
        }
    }
}

#[test]
fn a_program_starts_under_valgrind_and_gdb() {
    if needs(&["cc", "valgrind", "gdb"]) {
        let files = Scratch::new();
        let program = build(&files, "report", "report.c", &["cc"]);
        // Valgrind's tools are static programs.
        assert!(quietly(launched("valgrind").args(["-q", "--tool=none"]).arg(&program)).starts_with("kernel "));
        let session = quietly(launched("gdb").args(["-nx", "-batch", "-ex", "run"]).arg(&program));
        assert!(session.contains(&promoted()) && session.contains("exited normally"), "{session}");
    }
}
