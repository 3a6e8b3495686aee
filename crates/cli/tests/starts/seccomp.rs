//! No seccomp filter kills a program for a call of tollfree's, and one that allows those calls allows promotion.

use std::ffi::c_long;
use std::path::PathBuf;
use std::process::Command;

use libc::*;
use tollfree_startup::seccomp::tried_calls;

use crate::support::{Scratch, TOLLFREE, launched, needs, needs_root, plain};
use crate::{LEFT_OUT, build, library, preloaded, promoted, quietly};

/// All that `report.c` asks of the kernel, with its loader and libc.
#[rustfmt::skip]
const OWN_CALLS: &[c_long] = &[
    SYS_execve, SYS_brk, SYS_arch_prctl, SYS_mmap, SYS_munmap, SYS_mprotect, SYS_access, SYS_openat, SYS_newfstatat,
    SYS_fstat, SYS_read, SYS_pread64, SYS_close, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_prlimit64,
    SYS_getrandom, SYS_socketpair, SYS_write, SYS_exit_group,
];

struct Scene {
    files: Scratch,
    confine: PathBuf,
    report: PathBuf,
}

impl Scene {
    fn new() -> Option<Self> {
        needs(&["cc"]).then(Scratch::new).map(|files| Self {
            confine: build(&files, "confine", "confine.c", &["cc"]),
            report: build(&files, "report", "report.c", &["cc"]),
            files,
        })
    }

    /// A command whose further arguments run under a filter that tollfree has not seen being installed.
    fn under(&self, rule: &str, calls: &[c_long]) -> Command {
        let mut command = plain(&self.confine);
        command.args(["prctl", rule, &list(calls)]).current_dir(self.files.root());
        command
    }

    /// What the program prints when it is launched, and when it is preloaded by hand.
    fn outputs_under(&self, rule: &str, calls: &[c_long]) -> [String; 2] {
        let by_hand = ["/usr/bin/env", &format!("LD_PRELOAD={}", library())];
        [&[TOLLFREE, "run"], &by_hand].map(|way| quietly(self.under(rule, calls).args(way).arg(&self.report)))
    }
}

fn list(calls: &[c_long]) -> String {
    calls.iter().map(c_long::to_string).collect::<Vec<_>>().join(",")
}

fn in_the_kernel() -> String {
    format!("kernel {}\n", library())
}

#[test]
fn a_filter_that_the_program_installs_keeps_the_library_out_of_later_images() {
    let Some(scene) = Scene::new() else { return };
    for how in ["prctl", "syscall"] {
        for mut confine in [launched(&scene.confine), preloaded(&scene.confine)] {
            assert_eq!(quietly(confine.args([how, "allow", &list(OWN_CALLS)]).arg(&scene.report)), LEFT_OUT);
        }
    }
}

#[test]
fn the_file_is_not_looked_at_under_such_a_filter() {
    let Some(scene) = Scene::new() else { return };
    let program = build(&scene.files, "static", "report.c", &["cc", "-static"]);
    let calls = list(&[SYS_pread64, SYS_access]);
    assert_eq!(quietly(launched(&scene.confine).args(["prctl", "kill", &calls]).arg(program)), LEFT_OUT);
}

#[test]
fn a_filter_in_a_vfork_child_is_not_the_parents() {
    let Some(scene) = Scene::new() else { return };
    let output =
        quietly(launched(&scene.confine).args(["vfork", "kill", &list(&[SYS_memfd_create])]).arg(&scene.report));
    assert_eq!(output, format!("{LEFT_OUT}{}", promoted()));
}

#[test]
fn a_filter_that_no_wrapper_saw_is_noticed_by_the_next_image() {
    let Some(scene) = Scene::new() else { return };
    let arguments = ["raw", "allow", &list(OWN_CALLS), scene.report.to_str().unwrap()];
    assert_eq!(quietly(launched(&scene.confine).args(arguments)), in_the_kernel());
    if needs(&["setpriv", "unshare"]) && needs_root() {
        // So many groups put the count far down the status file.
        let groups = (1_500_000_000..1_500_001_000).map(|group| group.to_string()).collect::<Vec<_>>().join(",");
        let mut command = launched("setpriv");
        assert_eq!(quietly(command.args(["--groups", &groups]).arg(&scene.confine).args(arguments)), in_the_kernel());
        let mut command = launched("unshare");
        command.args(["-m", "sh", "-c", r#"mount -t tmpfs tmpfs /proc && exec "$@""#, "sh"]);
        assert_eq!(quietly(command.arg(&scene.confine).args(arguments)), in_the_kernel());
    }
}

#[test]
fn an_earlier_filter_that_kills_for_our_calls_leaves_the_program_in_the_kernel() {
    let Some(scene) = Scene::new() else { return };
    for call in [SYS_memfd_create, SYS_pwrite64, SYS_socket, SYS_sendmsg, SYS_getsockopt] {
        assert_eq!(scene.outputs_under("kill", &[call]), [LEFT_OUT.into(), in_the_kernel()], "{call}");
    }
    let diagnosis = scene.under("kill", &[SYS_memfd_create]).args([TOLLFREE, "doctor", "cat"]).output().unwrap();
    assert!(String::from_utf8_lossy(&diagnosis.stdout).contains("\nseccomp: "), "{diagnosis:?}");
}

#[test]
fn an_earlier_filter_that_kills_only_the_launcher_leaves_the_program_in_the_kernel() {
    let Some(scene) = Scene::new() else { return };
    assert_eq!(scene.outputs_under("kill", &[SYS_statfs]), [LEFT_OUT.into(), promoted()]);
}

#[test]
fn an_earlier_filter_that_allows_our_calls_allows_promotion() {
    let Some(scene) = Scene::new() else { return };
    assert_eq!(scene.outputs_under("kill", &[SYS_open, SYS_stat, SYS_setuid, SYS_ptrace]), [promoted(), promoted()]);
    assert_eq!(scene.outputs_under("refuse", &[SYS_io_uring_setup, SYS_userfaultfd]), [promoted(), promoted()]);
}

#[test]
fn the_trial_makes_every_call_that_promotion_does() {
    let Some(scene) = Scene::new() else { return };
    let calls: Vec<_> = tried_calls().chain(OWN_CALLS.iter().copied()).collect();
    let by_hand = format!("LD_PRELOAD={}", library());
    assert_eq!(quietly(scene.under("allow", &calls).args(["/usr/bin/env", &by_hand]).arg(&scene.report)), promoted());
}

#[test]
fn the_trial_does_not_become_the_init_of_a_new_pid_namespace() {
    let Some(scene) = Scene::new() else { return };
    if needs(&["unshare"]) && needs_root() {
        let mut command = scene.under("kill", &[SYS_ptrace]);
        command.args(["/usr/bin/env", "unshare", "--pid", TOLLFREE, "run", "sh", "-c", "sh -c 'echo $$' && true"]);
        assert_eq!(quietly(&mut command), "1\n");
    }
}
