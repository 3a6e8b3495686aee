//! `tollfree install` leaves a prefix that works, and disturbs nothing that is running.

mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{FFI, Process, Scratch, TOLLFREE, assert_same_bytes, launched_by, needs, needs_root, plain, run};

const LIBRARY: &str = "lib/libtollfree.so";

fn install_by(tollfree: impl AsRef<Path>, prefix: impl AsRef<Path>) -> Command {
    let mut command = plain(tollfree);
    command.env_remove("DESTDIR").args(["install", "--prefix"]).arg(prefix.as_ref());
    command
}

fn installed() -> Scratch {
    let prefix = Scratch::new();
    run(&mut install_by(TOLLFREE, prefix.root()));
    prefix
}

fn sorted(lines: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> = lines.lines().map(PathBuf::from).collect();
    paths.sort();
    paths
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    sorted(&run(plain("find").arg(folder).args(["!", "-type", "d"])))
}

fn inode(path: PathBuf) -> u64 {
    fs::metadata(path).unwrap().ino()
}

/// The subcommands that `--help` lists.
fn subcommands() -> Vec<String> {
    let help = run(plain(TOLLFREE).arg("--help"));
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = lines.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let names: Vec<_> = names.map(String::from).collect();
    assert!(names.contains(&"run".into()), "{help}");
    names
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let named = String::from_utf8_lossy(&output.stderr).contains(cause);
    assert!(output.status.code() == Some(125) && named && output.stdout.is_empty(), "{output:?}");
}

#[test]
fn the_installed_command_loads_the_installed_library() {
    let prefix = installed();
    assert_same_bytes(&prefix.path("bin/tollfree"), TOLLFREE.as_ref());
    let maps = run(launched_by(&prefix.path("bin/tollfree"), &[], "cat").arg("/proc/self/maps"));
    assert!(maps.contains(prefix.path(LIBRARY).to_str().unwrap()), "{maps}");
}

#[test]
fn pkg_config_builds_a_program_against_a_prefix_that_has_moved() {
    if needs(&["cc", "pkg-config"]) {
        let scratch = Scratch::new();
        run(&mut install_by(TOLLFREE, scratch.path("first")));
        fs::rename(scratch.path("first"), scratch.path("moved")).unwrap();
        let script = r#"pkg-config --modversion tollfree && cc "$0" $(pkg-config --cflags --libs tollfree) && ./a.out"#;
        let printed = run(plain("sh")
            .args(["-c", script, &format!("{FFI}/examples/pipeline.c")])
            .current_dir(scratch.root())
            .env("PKG_CONFIG_PATH", scratch.path("moved/lib/pkgconfig"))
            .env("LD_LIBRARY_PATH", scratch.path("moved/lib")));
        assert_eq!(printed, concat!(env!("CARGO_PKG_VERSION"), "\nthe total is 500500\n"));
    }
}

#[test]
fn everything_is_listed_and_readable_whatever_the_umask() {
    let scratch = Scratch::new();
    let script = r#"unset DESTDIR; umask 077; "$0" install --prefix new/prefix/"#;
    let listed = run(plain("sh").args(["-c", script, TOLLFREE]).current_dir(scratch.root()));
    assert_eq!(sorted(&listed), files_in(scratch.root()));
    for path in sorted(&run(plain("find").arg(scratch.root()))) {
        let expected = if path.is_dir() || path.ends_with("bin/tollfree") { 0o755 } else { 0o644 };
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o7777, expected, "{path:?}");
    }
}

#[test]
fn destdir_holds_the_whole_prefix() {
    let (stage, prefix) = (Scratch::new(), Scratch::new());
    let listed = sorted(&run(install_by(TOLLFREE, prefix.root()).env("DESTDIR", stage.root())));
    assert!(listed.contains(&stage.root().join(prefix.path(LIBRARY).strip_prefix("/").unwrap())), "{listed:?}");
    assert_eq!((files_in(stage.root()), files_in(prefix.root())), (listed, vec![]));
}

#[test]
fn reinstalling_leaves_a_running_program_its_library() {
    let prefix = installed();
    let command = prefix.path("bin/tollfree");
    let mut program = Process::start(&mut launched_by(&command, &[], "cat"));
    assert_eq!(program.ask("before"), "before");
    run(&mut install_by(&command, prefix.root()));
    let maps = fs::read_to_string(format!("/proc/{}/maps", program.pid())).unwrap();
    assert!(maps.contains(&format!("{} (deleted)", prefix.path(LIBRARY).display())), "{maps}");
    assert_eq!(program.ask("after"), "after");
    program.finish();
    assert_same_bytes(&command, TOLLFREE.as_ref());
}

#[test]
fn a_link_is_replaced_and_its_target_kept() {
    let prefix = Scratch::new();
    let target = prefix.write("target", "kept");
    fs::create_dir(prefix.path("lib")).unwrap();
    symlink(&target, prefix.path(LIBRARY)).unwrap();
    run(&mut install_by(TOLLFREE, prefix.root()));
    assert!(!prefix.path(LIBRARY).is_symlink());
    assert_eq!(fs::read_to_string(target).unwrap(), "kept");
}

#[test]
fn a_failure_leaves_the_earlier_installation_whole() {
    let prefix = installed();
    let obstacle = prefix.path("share/man/man1/tollfree-run.1");
    fs::remove_file(&obstacle).and_then(|()| fs::create_dir(&obstacle)).unwrap();
    let state = || (files_in(prefix.root()), inode(prefix.path(LIBRARY)), inode(prefix.path("bin/tollfree")));
    let before = state();
    assert_refused(&mut install_by(TOLLFREE, prefix.root()), "tollfree-run.1: a folder has that name");
    assert_eq!(state(), before);
}

#[test]
fn a_prefix_that_would_end_up_elsewhere_is_refused() {
    let scratch = Scratch::new();
    assert_refused(install_by(TOLLFREE, "~/.local").current_dir(scratch.root()), "$HOME");
    assert_refused(install_by(TOLLFREE, "/../out").env("DESTDIR", scratch.path("stage")), "out of DESTDIR");
    assert!(files_in(scratch.root()).is_empty());
}

#[test]
fn a_user_who_may_not_write_is_told_what_to_do() {
    if needs_root() {
        let prefix = installed();
        assert_refused(install_by(prefix.path("bin/tollfree"), prefix.root()).uid(65534).gid(65534), "as root");
    }
}

#[test]
fn a_prefix_that_services_cannot_use_gets_a_warning() {
    let (spaced, private) = (Scratch::new(), Scratch::new());
    fs::set_permissions(private.root(), Permissions::from_mode(0o700)).unwrap();
    for (prefix, cause) in [(spaced.path("a b"), "a space"), (private.path("a"), "other users cannot read")] {
        let output = install_by(TOLLFREE, prefix).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn each_public_subcommand_has_a_manual_page() {
    let prefix = installed();
    let page = |name: &str| fs::read_to_string(prefix.path(&format!("share/man/man1/{name}.1"))).unwrap();
    let names = subcommands();
    for name in &names {
        let title = format!("tollfree-{name}");
        assert!(page("tollfree").contains(&title.replace('-', r"\-")) && page(&title).contains(".SH SYNOPSIS"));
    }
    assert_eq!(files_in(&prefix.path("share/man")).len(), names.len() + 1);
    assert!(page("tollfree-run").contains(r"\-\-promote\-after"));
}

#[test]
fn bash_completes_public_subcommands_and_their_options() {
    let prefix = installed();
    let script = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _tollfree tollfree "${@: -1}" "${@: -2:1}"; printf '%s\n' "${COMPREPLY[@]}""#;
    let file = prefix.path("share/bash-completion/completions/tollfree");
    let offers = |words: &[&str]| run(plain("bash").args(["-c", script]).arg(&file).arg("tollfree").args(words));
    assert_eq!(offers(&[""]).lines().filter(|word| !word.starts_with('-')).collect::<Vec<_>>(), subcommands());
    assert_eq!(offers(&["env", "--sy"]), "--systemd\n");
}

#[test]
fn fish_completes_options_and_zsh_registers_its_function() {
    if needs(&["fish", "zsh"]) {
        let prefix = installed();
        let output = |shell, arguments: &[&str]| {
            run(plain(shell).args(arguments).current_dir(prefix.path("share")).env_clear().env("HOME", prefix.root()))
        };
        let fish =
            "source fish/vendor_completions.d/tollfree.fish; function tollfree; end; complete -C 'tollfree env --sy'";
        assert!(output("fish", &["--no-config", "-c", fish]).starts_with("--systemd\t"));
        let zsh = "fpath=($PWD/zsh/site-functions $fpath); autoload compinit; compinit -uD
            autoload +X _tollfree && echo $_comps[tollfree]";
        assert_eq!(output("zsh", &["-fc", zsh]), "_tollfree\n");
    }
}
