//! The code around a `syscall` instruction, and its runtime, find what the kernel would have left them.

use crate::support::{Scratch, launched, needs, plain};
use crate::{WITHOUT_PRELOAD, build, quietly};

/// Builds a program for the library and for the image, and runs each build.
fn assert_promoted_either_way(source: &str, arguments: &[&str]) {
    if needs(&["cc", "musl-gcc"]) {
        for compiler in WITHOUT_PRELOAD.into_iter().chain([&["cc"][..]]) {
            let files = Scratch::new();
            let program = build(&files, "program", source, &[compiler, &["-O1", "-fexceptions"]].concat());
            assert_eq!(quietly(launched(program).args(arguments)), "ring\n", "{compiler:?}");
        }
    }
}

#[test]
fn registers_flags_and_the_red_zone_survive_a_storm_of_signals() {
    assert_promoted_either_way("registers.c", &[]);
}

#[test]
fn a_thread_can_be_cancelled_at_any_moment() {
    assert_promoted_either_way("threads.c", &["cancel"]);
}

#[test]
fn the_stacks_of_ended_threads_are_given_back() {
    assert_promoted_either_way("threads.c", &["many"]);
}

#[test]
fn a_static_programs_unwinder_passes_a_blocked_call() {
    if needs(&["c++"]) {
        let files = Scratch::new();
        let program = build(&files, "unwinding", "unwinding.cc", &["c++", "-static", "-fnon-call-exceptions"]);
        assert_eq!(quietly(&mut launched(program)), "cancelled\nthrown\ncaught\n");
    }
}

#[test]
fn a_library_that_is_opened_later_is_patched_or_ends_promotion() {
    if needs(&["cc", "musl-gcc"]) {
        for compiler in ["cc", "musl-gcc"] {
            let files = Scratch::new();
            let program = build(&files, "program", "plugin.c", &[compiler]);
            for (kind, carrier) in [("-DROOMY", "ring\n"), ("-DCRAMPED", "kernel\n")] {
                let library = build(&files, "library.so", "plugin.c", &[compiler, "-shared", "-DPLUGIN", kind]);
                assert_eq!(quietly(launched(&program).arg(library)), carrier, "{compiler}");
            }
        }
    }
}

#[test]
fn a_program_that_takes_the_images_segment_register_goes_back_to_the_kernel() {
    if needs(&["musl-gcc"]) {
        let files = Scratch::new();
        assert_eq!(quietly(&mut launched(build(&files, "program", "own_segment.c", &["musl-gcc"]))), "unread\n");
    }
}

#[test]
fn handlers_children_and_filters_meet_calls_as_in_the_kernel() {
    let hazards = "nested_handlers exec_among_signals fault_after_a_spawn signal_after_a_vfork killed_in_vfork \
                   children_killed_at_once cancelled_under_a_filter bad_pointers";
    if needs(&["cc", "musl-gcc"]) {
        for compiler in WITHOUT_PRELOAD.into_iter().chain([&["cc"][..]]) {
            let files = Scratch::new();
            let program = build(&files, "hazards", "hazards.c", compiler);
            for hazard in hazards.split(' ') {
                let expected = quietly(plain(&program).arg(hazard));
                assert_ne!(expected, "");
                assert_eq!(quietly(launched(&program).arg(hazard)), expected, "{hazard} {compiler:?}");
            }
        }
    }
}

#[test]
fn a_program_that_could_take_that_register_unseen_is_left_to_the_kernel() {
    if needs(&["musl-gcc"]) {
        let files = Scratch::new();
        let source = files.write("take.c", r#"asm(".text; wrgsbase %rdi; ret");"#);
        let program = build(&files, "report", "report.c", &["musl-gcc", source.to_str().unwrap()]);
        assert_eq!(quietly(&mut launched(program)), crate::LEFT_OUT);
    }
}
