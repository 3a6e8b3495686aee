//! The command, copied alone to a folder, finds a safe place for its library.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use rustix::process::geteuid;
use tempfile::TempDir;

const NOBODY: u32 = 65534;
/// Prints the library's path, if the loader mapped it.
const SHOW: [&str; 3] = ["sh", "-c", r#"grep -qF "$LD_PRELOAD" /proc/self/maps && printf %s "$LD_PRELOAD""#];

/// A folder that holds the command in `bin`, a home with a cache, and a `tmp`.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir_in("/tmp").unwrap());
        for (folder, mode) in [("", 0o755), ("bin", 0o755), ("home", 0o755), ("home/.cache", 0o755), ("tmp", 0o1777)] {
            machine.folder(folder, mode);
        }
        // Copied by another process: a child forked while we held the file open would make it busy (ETXTBSY).
        let copy = Command::new("install").arg(env!("CARGO_BIN_EXE_tollfree")).arg(machine.path("bin")).status();
        assert!(copy.unwrap().success());
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn folder(&self, name: &str, mode: u32) -> PathBuf {
        fs::create_dir_all(self.path(name)).unwrap();
        set_mode(&self.path(name), mode);
        self.path(name)
    }

    /// `tollfree run`, started through the words of `wrapper`.
    fn launch_through(&self, wrapper: &[&str]) -> Command {
        let mut command = Command::new("env");
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.path("home")).env("TMPDIR", self.path("tmp"));
        command.current_dir(self.path("")).args(wrapper).arg(self.path("bin/tollfree")).args(["run", "--"]);
        command
    }

    fn launch(&self) -> Command {
        self.launch_through(&[])
    }

    fn library(&self) -> PathBuf {
        library_of(&mut self.launch())
    }
}

fn library_of(launch: &mut Command) -> PathBuf {
    library_in(launch.args(SHOW).output().unwrap())
}

fn library_in(output: Output) -> PathBuf {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().into()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn own_folder(parent: &str) -> String {
    format!("{parent}/tollfree-{}", geteuid().as_raw())
}

fn has(available: bool, what: &str) -> bool {
    if !available {
        assert!(std::env::var_os("CI").is_none_or(|value| value != "true"), "this test needs {what}");
        eprintln!("skipped: this test needs {what}");
    }
    available
}

fn has_root() -> bool {
    has(geteuid().is_root(), "root, to act as a second user")
}

fn has_mounts() -> bool {
    let probe = Command::new("unshare").args(["-rm", "mount", "-t", "tmpfs", "tmpfs", "/tmp"]).output();
    has(probe.is_ok_and(|output| output.status.success()), "a private mount namespace (unshare -rm)")
}

#[test]
fn the_library_is_written_to_the_cache_once() {
    let machine = Machine::new();
    let library = machine.library();
    assert_eq!(library.parent().unwrap(), machine.path(&own_folder("home/.cache")));
    let first = File::open(&library).unwrap();
    assert_eq!(machine.library().metadata().unwrap().ino(), first.metadata().unwrap().ino());

    let cache = machine.folder("cache", 0o755);
    assert!(library_of(machine.launch().env("XDG_CACHE_HOME", &cache)).starts_with(cache));
}

#[test]
fn everyone_can_read_it_despite_a_private_home_and_umask() {
    let machine = Machine::new();
    machine.folder("home", 0o700);
    let library = library_of(&mut machine.launch_through(&["sh", "-c", r#"umask 077; exec "$@""#, "sh"]));
    let folder = machine.path(&own_folder("tmp"));
    assert_eq!(library.parent().unwrap(), folder);
    assert_eq!([folder, library].map(|path| path.metadata().unwrap().mode() & 0o777), [0o755, 0o444]);
}

#[test]
fn a_program_that_changes_user_still_loads_it() {
    if has_root() {
        let machine = Machine::new();
        machine.folder("home", 0o700);
        let drop_privileges = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
        assert_eq!(library_of(machine.launch().args(drop_privileges)), machine.library());
    }
}

#[test]
fn a_user_needs_no_writable_home() {
    let machine = Machine::new();
    machine.folder("home/.cache", 0o555);
    for home in ["home", "missing"] {
        let mut launch = machine.launch();
        if geteuid().is_root() {
            launch.uid(NOBODY).gid(NOBODY);
        }
        assert!(library_of(launch.env("HOME", machine.path(home))).starts_with(machine.path("tmp")));
    }
}

#[test]
fn folders_that_the_loader_would_misread_or_others_can_change_are_skipped() {
    let machine = Machine::new();
    for (name, mode) in [("a b", 0o755), ("a:b", 0o755), ("$LIB", 0o755), ("all", 0o777), ("group", 0o775)] {
        machine.folder(name, mode);
        let cache = machine.folder(&format!("{name}/cache"), 0o755);
        assert!(library_of(machine.launch().env("XDG_CACHE_HOME", &cache)).starts_with(machine.path("tmp")), "{name}");
        assert_eq!(cache.read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_name_taken_by_a_link_a_file_or_an_open_folder_is_passed_over() {
    let machine = Machine::new();
    let (name, target) = (own_folder("tmp"), machine.folder("target", 0o700));
    symlink(&target, machine.path(&name)).unwrap();
    fs::write(machine.path(&format!("{name}-1")), "").unwrap();
    machine.folder(&format!("{name}-2"), 0o1777);
    let library = library_of(machine.launch().env_remove("HOME"));
    assert_eq!(library.parent().unwrap(), machine.path(&format!("{name}-3")));
    assert_eq!((target.read_dir().unwrap().count(), target.metadata().unwrap().mode() & 0o777), (0, 0o700));
}

#[test]
fn nothing_that_another_user_owns_is_used() {
    if has_root() {
        let machine = Machine::new();
        let installed = machine.path("bin/libtollfree.so");
        fs::copy(machine.library(), &installed).unwrap();
        for path in [installed, machine.path("home"), machine.folder("tmp/tollfree-0", 0o755)] {
            chown(path, Some(NOBODY), None).unwrap();
        }
        assert_eq!(machine.library().parent().unwrap(), machine.path("tmp/tollfree-0-1"));
    }
}

#[test]
fn a_path_that_another_user_has_taken_since_the_launch_is_not_loaded() {
    if has_root() {
        // Each stands for a cleaner that removes the folder, and another user who puts a library in its place.
        for taking in [
            r#"chown -R 1234 "$folder""#,
            r#"chown 1234 "$folder/..""#,
            r#"mv "$folder" elsewhere && ln -s "$PWD/elsewhere" "$folder" && chown -h 1234 "$folder""#,
        ] {
            let machine = Machine::new();
            let script = format!(r#"folder=${{LD_PRELOAD%/*}}; {taking}; exec cat /proc/self/maps"#);
            let output = machine.launch().env_remove("HOME").args(["sh", "-c", &script]).output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
            assert!(!String::from_utf8_lossy(&output.stdout).contains("libtollfree"), "{taking}");
        }
    }
}

#[test]
fn env_never_names_a_copy_in_a_shared_folder() {
    if has_root() {
        let machine = Machine::new();
        chown(machine.folder("home", 0o700), Some(NOBODY), None).unwrap();
        fs::remove_dir(machine.path("home/.cache")).unwrap();
        let print = |home| {
            let mut command = Command::new(machine.path("bin/tollfree"));
            command.env_clear().env("HOME", machine.path(home)).env("TMPDIR", machine.path("tmp"));
            command.uid(NOBODY).gid(NOBODY).arg("env").output().unwrap()
        };
        let printed = String::from_utf8(print("home").stdout).unwrap();
        assert!(printed.contains(machine.path("home/.cache").to_str().unwrap()), "{printed}");
        let refusal = print("missing");
        assert_eq!(refusal.status.code(), Some(125));
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("tollfree install"), "{refusal:?}");
    }
}

#[test]
fn an_installed_copy_is_used_only_while_it_is_identical() {
    let machine = Machine::new();
    let cached = machine.library();
    let mut contents = fs::read(&cached).unwrap();
    let installed = machine.folder("lib", 0o755).join("libtollfree.so");
    fs::write(&installed, &contents).unwrap();
    set_mode(&installed, 0o644);
    assert_eq!(machine.library(), installed);

    *contents.last_mut().unwrap() ^= 1;
    fs::write(&installed, &contents).unwrap();
    assert_eq!(machine.library(), cached);
}

#[test]
fn a_damaged_copy_is_replaced_without_writing_to_it() {
    let machine = Machine::new();
    let library = machine.library();
    set_mode(&library, 0o644);
    fs::write(&library, "damaged").unwrap();
    let mut damaged = File::open(&library).unwrap();
    assert_eq!(machine.library(), library);
    let mut contents = String::new();
    damaged.read_to_string(&mut contents).unwrap();
    assert_eq!(contents, "damaged");
}

#[test]
fn concurrent_first_launches_all_load_one_whole_file() {
    let machine = Machine::new();
    let start = |_| machine.launch().args(SHOW).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let launches: Vec<_> = (0..16).map(start).collect();
    let mut libraries: Vec<_> =
        launches.into_iter().map(|child| library_in(child.wait_with_output().unwrap())).collect();
    libraries.dedup();
    let files = machine.path(&own_folder("home/.cache")).read_dir().unwrap();
    assert_eq!(libraries, files.map(|entry| entry.unwrap().path()).collect::<Vec<_>>());
}

#[test]
fn a_file_size_limit_gives_a_message_instead_of_sigxfsz() {
    let machine = Machine::new();
    // Without a copy to find, as there may be in the real `/tmp`.
    let script = r#"exec 3< "$1"; shift
        for folder in /tmp /var/tmp /dev/shm; do mount -t tmpfs tmpfs $folder || exit; done
        ulimit -f 1 && exec /proc/self/fd/3 "$@""#;
    if has_mounts() {
        let output =
            machine.launch_through(&["unshare", "-rm", "sh", "-c", script, "sh"]).arg("true").output().unwrap();
        assert_eq!(output.status.code(), Some(125), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("ulimit -f"), "{output:?}");
    }
}

#[test]
fn a_noexec_mount_is_skipped() {
    if has_mounts() {
        let machine = Machine::new();
        let script = r#"mount -t tmpfs -o noexec,mode=755 tmpfs home/.cache && exec "$@""#;
        let library = library_of(&mut machine.launch_through(&["unshare", "-rm", "sh", "-c", script, "sh"]));
        assert!(library.starts_with(machine.path("tmp")));
    }
}

#[test]
fn a_private_folder_is_the_last_resort_and_then_each_refusal_is_explained() {
    if has_mounts() {
        let machine = Machine::new();
        // In its own namespace, the command sees only private or noexec folders.
        let script = r#"exec 3< "$1"; shift
            for folder in /var/tmp /dev/shm; do mount -t tmpfs -o noexec tmpfs $folder || exit; done
            mount -t tmpfs -o "$OPTIONS" tmpfs /tmp && exec /proc/self/fd/3 "$@""#;
        let launch = || machine.launch_through(&["unshare", "-rm", "sh", "-c", script, "sh"]);
        assert!(library_of(launch().env("OPTIONS", "mode=700")).starts_with("/tmp/tollfree-0"));

        let output = launch().env("OPTIONS", "ro").arg("true").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(125), "{message}");
        for part in ["/tmp: Read-only file system", "/dev/shm: it is mounted noexec", "Set TMPDIR"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
