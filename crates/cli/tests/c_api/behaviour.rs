//! Programs that check their own results. Each runs on both back ends, with no mapped sockets, and under `run`.

use std::os::unix::process::ExitStatusExt;

use crate::build;
use crate::support::{Process, launched, needs, plain, run};

#[track_caller]
fn passes(source: &str) {
    if needs(&["cc"]) {
        let program = build(source, &[]);
        // This has glibc overwrite whatever is freed.
        run(plain(&program).env("GLIBC_TUNABLES", "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"));
        run(plain(&program).env("TOLLFREE_BACKEND", "epoll"));
        run(plain(&program).env("TOLLFREE_OFF", "1"));
        run(&mut launched(&program));
    }
}

#[test]
fn bad_arguments_are_refused_and_named() {
    passes("arguments.c");
}

#[test]
fn groups_follow_their_settings() {
    passes("groups.c");
}

#[test]
fn fibers_are_joined_cancelled_and_timed_out() {
    passes("fibers.c");
}

#[test]
fn scopes_and_loops_carry_failures() {
    passes("parallel.c");
}

#[test]
fn schedules_are_named_and_a_policy_gets_every_event() {
    passes("scheduling.c");
}

#[test]
fn each_bit_redirects_its_own_set() {
    passes("redirect.c");
}

#[test]
fn locks_and_channels_work_between_fibers_and_threads() {
    passes("sync.c");
}

#[test]
fn file_streams_keep_bytes_and_report_errors() {
    passes("files.c");
}

#[test]
fn siblings_share_pthread_mutexes_and_close_each_others_descriptors() {
    passes("siblings.c");
}

#[test]
fn no_lock_of_libcs_that_a_parked_fiber_holds_or_awaits_stops_its_client() {
    passes("locks.c");
}

#[test]
fn stdio_parks_in_a_linked_program_that_has_shared_its_memory() {
    if needs(&["cc"]) {
        let program = build("locks.c", &[]);
        run(plain(&program).arg("clone"));
        run(plain(&program).arg("clone").env("TOLLFREE_BACKEND", "epoll"));
    }
}

#[test]
fn a_fiber_that_waited_in_call_once_runs_its_own_callable() {
    if needs(&["c++"]) {
        let program = build("call_once.cc", &[]);
        run(&mut plain(&program));
        run(&mut launched(&program));
    }
}

#[test]
fn a_bad_variable_does_not_hide_a_siblings_close() {
    if needs(&["cc"]) {
        let program = build("siblings.c", &[]);
        run(plain(&program).env("TOLLFREE_ONLY", "no address"));
    }
}

#[test]
fn a_dead_programs_ports_and_locks_are_free() {
    passes("successor.c");
}

#[test]
fn a_large_frame_is_reported_with_the_flags_of_pkg_config() {
    if needs(&["cc"]) {
        let flags = include_str!("../../../ffi/tollfree.pc.in").lines().find_map(|line| line.strip_prefix("Cflags:"));
        let flags: Vec<_> = flags.unwrap().split_whitespace().filter(|flag| !flag.starts_with("-I")).collect();
        let program = build("overflow.c", &flags);
        let mut process = Process::start(&mut plain(&program));
        assert_eq!(process.wait().0.signal(), Some(libc::SIGABRT));
        assert!(process.errors().ends_with("raise \"stack_size\" with tollfree_group_set\n"), "{}", process.errors());
    }
}

#[test]
fn regions_carry_bytes_and_notifications() {
    passes("regions.c");
}

#[test]
fn calls_get_their_own_replies() {
    passes("rpc.c");
}

#[test]
fn stdio_children_and_locks_leave_the_siblings_running() {
    passes("parking.c");
}

#[test]
fn groups_stop_scopes_drain_and_waits_are_selected_and_ended() {
    passes("servers.c");
}

#[test]
fn transfers_are_started_and_redirected_and_their_sender_is_known() {
    passes("transfers.c");
}

#[test]
fn regions_and_calls_cross_the_network_or_say_how_to_get_that() {
    if needs(&["cc"]) {
        let program = build("transfers.c", &[]);
        let mut command = plain(&program);
        command.env("TOLLFREE_TRANSPORT", "fabric").env("TOLLFREE_LISTEN", "127.0.0.1:0").env("FI_PROVIDER", "tcp");
        let mut process = Process::start(command.env("TOLLFREE_SECRET", "the-secret-of-this-test"));
        let has_passed = process.wait().0.success();
        match env!("EMBEDDED_LIBRARY_HAS_FABRIC") {
            "true" => assert!(has_passed, "{}", process.errors()),
            _ => assert!(process.errors().contains("TOLLFREE_LIBRARY_FABRIC=on"), "{}", process.errors()),
        }
    }
}

#[test]
fn a_cpp_exception_can_be_caught_on_a_fiber_and_otherwise_aborts() {
    if needs(&["c++"]) {
        let program = build("lambdas.cc", &[]);
        assert_eq!(run(&mut plain(&program)), "caught\n");
        let mut escaping = plain("sh");
        escaping.args(["-c", r#"ulimit -c 0; exec "$0" escape"#]).arg(program.as_ref());
        assert_eq!(Process::start(&mut escaping).wait().0.signal(), Some(libc::SIGABRT));
    }
}
