//! A program that gets the image is otherwise as the kernel started it, and one that cannot get it starts all the same.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use rustix::fs::{XattrFlags, setxattr};

use crate::support::{Process, Scratch, TOLLFREE, launched, needs, needs_root, plain};
use crate::{WITHOUT_PRELOAD, build, executable, quietly};

const AS_NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

/// A program, and a copy of the command that any user can run.
struct Scene {
    files: Scratch,
    program: PathBuf,
    tollfree: PathBuf,
}

impl Scene {
    fn new(compiler: &[&str]) -> Self {
        let files = Scratch::new();
        fs::set_permissions(files.root(), Permissions::from_mode(0o755)).unwrap();
        let program = build(&files, "identity", "identity.c", compiler);
        Self { program, tollfree: executable(&files, "tollfree", fs::read(TOLLFREE).unwrap()), files }
    }

    /// The program is the same with the launcher as without, between these two commands, but for who carries its bytes.
    #[track_caller]
    fn assert_same(&self, outer: &[&str], inner: &[&str], arguments: &[&str], carrier: &str) {
        let outcome = |launcher: &[&Path]| {
            let mut command = plain("env");
            command.args(outer).args(launcher).args(inner).arg(&self.program).args(arguments);
            outcome(command.current_dir(self.files.root()))
        };
        let (status, output, errors) = outcome(&[]);
        let expected = output.strip_suffix("kernel\n").unwrap_or_else(|| panic!("{output}{errors}"));
        assert_eq!(outcome(&[&self.tollfree, "run".as_ref()]), (status, format!("{expected}{carrier}\n"), errors));
    }
}

fn outcome(command: &mut Command) -> (ExitStatus, String, String) {
    let mut process = Process::start(command);
    let (status, output) = process.wait();
    (status, output, process.errors())
}

#[test]
fn its_path_arguments_signals_descriptors_and_status_are_its_own() {
    if needs(&["cc", "musl-gcc"]) {
        for scene in WITHOUT_PRELOAD.map(Scene::new) {
            for arguments in [&["", "two words", "--"][..], &["exit"], &["die"]] {
                scene.assert_same(&[], &[], arguments, "ring");
            }
            for signals in ["--block-signal=CHLD,TRAP", "--ignore-signal=CHLD,TRAP"] {
                scene.assert_same(&[], &["env", signals], &[], "ring");
            }
            let process = Process::start(launched(&scene.program).arg("pid"));
            let line = format!("\npid {}\n", process.pid());
            assert!(process.finish().contains(&line));
        }
    }
}

#[test]
fn it_is_promoted_as_an_ordinary_user_and_as_pid_1() {
    if needs(&["musl-gcc", "setpriv", "unshare"]) && needs_root() {
        let (scene, as_init) = (Scene::new(&["musl-gcc", "-static"]), ["unshare", "--pid", "--fork", "--mount-proc"]);
        scene.assert_same(&AS_NOBODY, &[], &[], "ring");
        // Without CAP_SYS_PTRACE, as in a container, nothing can attach to a process that has just changed user.
        let without_ptrace = ["setpriv", "--bounding-set=-sys_ptrace"];
        scene.assert_same(&without_ptrace, &AS_NOBODY, &["", "two words"], "ring");
        scene.assert_same(&as_init, &[], &["pid"], "ring");
        scene.assert_same(&[as_init, AS_NOBODY].concat(), &[], &["pid"], "ring");
        // A tracer would be the new namespace's init, and nothing could start there once it had gone.
        scene.assert_same(&["unshare", "--pid"], &[], &[], "kernel");
    }
}

#[test]
fn with_no_folder_to_write_the_image_comes_from_the_command() {
    if needs(&["musl-gcc", "unshare"]) && needs_root() {
        let script = r#"for folder in /tmp /var/tmp /dev/shm; do mount -o bind,ro $folder $folder; done
            unset HOME TMPDIR XDG_CACHE_HOME; exec "$@""#;
        Scene::new(&["musl-gcc"]).assert_same(&["unshare", "-m", "sh", "-ec", script, "sh"], &[], &[], "ring");
    }
}

#[test]
fn a_program_that_gains_rights_keeps_them() {
    if needs(&["musl-gcc", "setpriv"]) && needs_root() {
        let scene = Scene::new(&["musl-gcc", "-static"]);
        let by_shell = ["sh", "-c", r#"exec "$0""#];
        // Version 2, effective, with CAP_NET_BIND_SERVICE.
        let capabilities = [0x0200_0001_u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes);
        setxattr(&scene.program, "security.capability", capabilities.as_flattened(), XattrFlags::empty()).unwrap();
        scene.assert_same(&AS_NOBODY, &[], &[], "kernel");
        scene.assert_same(&AS_NOBODY, &by_shell, &[], "kernel");

        let scene = Scene::new(&["musl-gcc", "-static"]);
        fs::set_permissions(&scene.program, Permissions::from_mode(0o4755)).unwrap();
        scene.assert_same(&AS_NOBODY, &by_shell, &[], "kernel");
        let script = executable(&scene.files, "script", format!("#!{}\n", scene.program.display()));
        Scene { program: script, ..scene }.assert_same(&AS_NOBODY, &[], &[], "kernel");
    }
}

#[test]
fn a_program_that_cannot_be_read_or_traced_starts() {
    if needs(&["cc", "setpriv"]) && needs_root() {
        let scene = Scene::new(&["cc", "-static"]);
        let confine = build(&scene.files, "confine", "confine.c", &["cc"]);
        for (rule, call, carrier) in [
            ("kill", libc::SYS_ptrace, "kernel"),
            ("refuse", libc::SYS_ptrace, "kernel"),
            ("kill", libc::SYS_acct, "ring"),
        ] {
            let filter = [confine.to_str().unwrap(), "prctl", rule, &call.to_string()];
            scene.assert_same(&filter, &[], &[], carrier);
            scene.assert_same(&filter, &["/usr/bin/env"], &[], carrier);
        }
        let report = build(&scene.files, "report", "report.c", &["cc", "-static"]);
        fs::set_permissions(&report, Permissions::from_mode(0o711)).unwrap();
        let mut command = plain(AS_NOBODY[0]);
        assert_eq!(quietly(command.args(&AS_NOBODY[1..]).arg(&scene.tollfree).arg("run").arg(report)), crate::LEFT_OUT);
    }
}

#[test]
fn a_damaged_file_does_what_it_would_have_done() {
    if needs(&["cc", "musl-gcc"]) {
        let files = Scratch::new();
        let starter = build(&files, "starter", "starter.c", &["cc"]);
        let source = files.write("main.c", "int main(void) { return 3; }");
        crate::run(plain("musl-gcc").args(["-static", "-o", "whole"]).arg(source).current_dir(files.root()));
        let whole = fs::read(files.path("whole")).unwrap();
        let cut = [20, 64, 200, 4096, 4200, 8192, whole.len() - 100].map(|length| whole[..length].to_vec());
        // The header's type, entry point, and its two tables' places, sizes and counts, then each field of the first segments.
        let places = [16, 24, 26, 32, 40, 42, 54, 56, 58, 60, 62].into_iter().chain((64..64 + 3 * 56).step_by(8));
        let changed = places.flat_map(|place| [0, 0x7f].map(|byte| (place, byte))).map(|(place, byte)| {
            let mut bytes = whole.clone();
            bytes[place..place + 2].fill(byte);
            bytes
        });
        for (index, bytes) in cut.into_iter().chain(changed).enumerate() {
            let program = executable(&files, &format!("damaged-{index}"), bytes);
            let [expected, found] =
                [plain(&starter), launched(&starter)].map(|mut it| outcome(it.arg("execve").arg(&program)));
            assert_eq!(found, expected, "{index}");
        }
    }
}

#[test]
fn a_launcher_that_is_itself_launched_launches_the_program_and_its_children() {
    if needs(&["musl-gcc"]) {
        let files = Scratch::new();
        let [starter, report] = ["starter", "report"].map(|it| build(&files, it, &format!("{it}.c"), &["musl-gcc"]));
        assert_eq!(quietly(launched(TOLLFREE).arg("run").arg(starter).arg("execve").arg(report)), crate::ENTERED);
    }
}

#[test]
fn the_variable_is_followed_only_to_the_file_that_the_parent_has() {
    let files = Scratch::new();
    let other =
        format!("TOLLFREE_LIBRARY={}", files.write("libtollfree.so", fs::read(crate::library()).unwrap()).display());
    assert_eq!(quietly(launched("env").args(["-i", &other, "/usr/bin/env"])), format!("{other}\n"));
}
