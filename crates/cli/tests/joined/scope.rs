//! What redirection leaves alone, and the one hazard that it reports. The program is `scope.c`.

use crate::support::{Process, eventually, needs};
use crate::{BACK_ENDS, command, on_fibers};

fn assert_prints(part: &str, lines: &[&str]) {
    if !needs(&["cc"]) {
        return;
    }
    let program = on_fibers("scope.c", &[]);
    for back_end in BACK_ENDS {
        let mut process = Process::start(command(&program, back_end).arg(part));
        let (status, output) = process.wait();
        assert_eq!(output.lines().collect::<Vec<_>>(), lines, "on {back_end}");
        assert_eq!((status.success(), process.errors().as_str()), (true, ""), "on {back_end}");
    }
}

#[test]
fn each_set_alone_leaves_the_others_direct() {
    assert_prints(
        "sets",
        &[
            "all: sockets waits sleeps files names",
            "sockets: sockets",
            "waits: waits",
            "sleeps: sleeps",
            "files: files",
            "names: names",
            "none:",
        ],
    );
}

#[test]
fn other_threads_make_their_own_calls() {
    assert_prints(
        "threads",
        &[
            "a thread's calls park its maker: 0",
            "a worker's job parks its maker: 1",
            "afterwards: sockets waits sleeps files names",
        ],
    );
}

#[test]
fn descriptors_0_to_2_never_park() {
    assert_prints("standard", &["-1: socket pipe", "0:", "1:", "2:"]);
}

#[test]
fn a_client_that_is_stalled_on_a_pthread_mutex_is_reported() {
    if !needs(&["cc"]) {
        return;
    }
    let program = on_fibers("scope.c", &[]);
    for process in BACK_ENDS.map(|back_end| Process::start(command(&program, back_end).arg("stall"))) {
        eventually("the stall is reported", || process.errors().ends_with('\n') || process.has_ended());
        let report = process.errors();
        assert!(
            report.starts_with("tollfree: ") && report.contains("tollfree-0") && report.contains("lock"),
            "{report}"
        );
        assert!(!process.has_ended(), "a report is all that should happen");
    }
}
