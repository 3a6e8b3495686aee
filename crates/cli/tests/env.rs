//! What `tollfree env` prints, as real shells and systemd read it.

mod support;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::{Value, json};
use support::{Scratch, TOLLFREE, needs, needs_that, plain, run};

/// An abstract socket's name, with all that a shell or systemd might take for syntax.
const AWKWARD: &str = "@a b\t'c' \"d\" $HOME ${e} `f` %n %% \\n \\\n[Unit]\r#;\u{1b}1 é\\";

/// An installation, whose command starts with an empty environment.
struct Installed(Scratch);

impl Installed {
    fn new() -> Self {
        let prefix = Scratch::new();
        run(plain(TOLLFREE).env_clear().args(["install", "--prefix"]).arg(prefix.root()));
        Self(prefix)
    }

    fn tollfree(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.0.path("bin/tollfree"));
        command.env_clear().env("TMPDIR", self.0.root()).args(words);
        command
    }

    fn library(&self) -> String {
        self.0.path("lib/libtollfree.so").display().to_string()
    }
}

/// [`AWKWARD`] as an entry of a list.
fn listed() -> String {
    AWKWARD.replace('\\', r"\\")
}

fn stdout(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// tollfree's variables, from a command that ends in `env -0`.
fn variables(command: &mut Command) -> BTreeSet<String> {
    let all = stdout(command);
    let ours =
        all.split(|&byte| byte == 0).filter(|entry| entry.starts_with(b"TOLLFREE_") || entry.starts_with(b"LD_"));
    // Only `run` has tried the seccomp filters that the program will be under.
    let ours = ours.filter(|entry| !entry.starts_with(b"TOLLFREE_SECCOMP_FILTERS="));
    ours.map(|entry| entry.escape_ascii().to_string()).collect()
}

/// The message of a command that fails and prints nothing else.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.code() == Some(125) && output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_shell_ends_up_with_what_run_sets() {
    let installed = Installed::new();
    let with_options = |subcommand| {
        let mut command = installed.tollfree(&[subcommand, "--only", AWKWARD, "--only", "6379", "--spin", "off"]);
        command.args(["--max-memory", "1.5G", "--promote-after", "7", "--except"]).arg(OsStr::from_bytes(b"/a,\xff"));
        command.env("LD_PRELOAD", "libm.so.6");
        command
    };
    let expected = variables(with_options("run").args(["--", "/usr/bin/env", "-0"]));
    assert!(expected.contains(&format!("LD_PRELOAD=libm.so.6:{}", installed.library())), "{expected:?}");
    let script = [stdout(&mut with_options("env")), b"/usr/bin/env -0".into()].concat();
    let script = installed.0.write("script", script);
    for shell in ["sh", "bash", "zsh", "fish"].into_iter().filter(|shell| needs(&[shell])) {
        let mut reader = plain(shell);
        reader.env_clear().env("HOME", installed.0.root()).env("LANG", "C.UTF-8").arg(&script);
        if shell == "fish" {
            // Otherwise it starts indexing the machine's manual pages in the background.
            fs::create_dir_all(installed.0.path(".local/share/fish/generated_completions")).unwrap();
        }
        assert_eq!(variables(&mut reader), expected, "{shell}");
    }
}

#[test]
fn systemd_reads_the_drop_in_back_exactly() {
    if needs(&["systemd-analyze"]) {
        let installed = Installed::new();
        fs::create_dir(installed.0.path("probe.service.d")).unwrap();
        let drop_in = stdout(&mut installed.tollfree(&["env", "--systemd", "--only", AWKWARD]));
        installed.0.write("probe.service.d/tollfree.conf", drop_in);
        let unit =
            installed.0.write("probe.service", "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/bin/true\n");
        // At this level it prints the unit as it was parsed.
        let parsed = run(plain("systemd-analyze").arg("verify").arg(unit).env("SYSTEMD_LOG_LEVEL", "debug"));
        for variable in [format!("LD_PRELOAD={}", installed.library()), format!("TOLLFREE_ONLY={}", listed())] {
            assert!(parsed.contains(&format!("Environment: {variable}\n")), "{variable:?} is not in {parsed}");
        }
    }
}

#[test]
fn a_units_drop_in_loosens_what_its_files_forbid_and_keeps_its_own_preload() {
    if !needs(&["systemd-analyze"]) {
        return;
    }
    let installed = Installed::new();
    fs::create_dir(installed.0.path("shop@1.service.d")).unwrap();
    let unit = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/bin/true\nPrivateUsers=true\nNoExecPaths=/\n";
    installed.0.write("shop@.service", unit);
    let hardening =
        "[Service]\r\nRestrictAddressFamilies=AF_INET \\\r\n AF_UNIX\r\nEnvironment=A=b \"LD_PRELOAD=libm.so.6\"\r\n";
    installed.0.write("shop@1.service.d/hardening.conf", hardening);
    let print = |unit| {
        let mut command = installed.tollfree(&["env", "--systemd", unit]);
        command.env("SYSTEMD_UNIT_PATH", installed.0.root());
        command
    };
    let (drop_in, library) = (String::from_utf8(stdout(&mut print("shop@1"))).unwrap(), installed.library());
    let expected = format!(
        "[Service]\nEnvironment=\"LD_PRELOAD=libm.so.6:{library}\"\nRestrictAddressFamilies=AF_NETLINK\nPrivateUsers=no\nExecPaths=-{library}"
    );
    assert_eq!(Vec::from_iter(drop_in.lines().filter(|line| !line.starts_with('#'))).join("\n"), expected);

    installed.0.write("shop@1.service.d/tollfree.conf", &drop_in);
    assert_eq!(stdout(&mut print("shop@1.service")), drop_in.as_bytes());
    let mut verify = plain("systemd-analyze");
    verify.args(["verify", "shop@1.service"]).env("SYSTEMD_UNIT_PATH", format!("{}:", installed.0.root().display()));
    let parsed = run(verify.env("SYSTEMD_LOG_LEVEL", "debug"));
    assert!(parsed.contains("PrivateUsers: no\n") && parsed.contains(&format!("ExecPaths: -{library}\n")), "{parsed}");

    assert!(refusal(&mut print("none")).contains("there is no unit 'none.service'"));
    installed.0.write("postgresql@.service", "[Service]\nExecStart=-/usr/bin/pg_ctlcluster %i start\n");
    assert!(refusal(&mut print("postgresql@15-main")).contains("/etc/postgresql/15/main/environment"));
}

#[test]
fn a_drop_in_takes_nothing_from_the_callers_environment() {
    let installed = Installed::new();
    let mut command = installed.tollfree(&["env", "--systemd", "--spin", "off"]);
    let output = command.env("LD_PRELOAD", "libm.so.6").env("TOLLFREE_ONLY", "80").output().unwrap();
    let library = installed.library();
    let expected = format!("[Service]\nEnvironment=\"LD_PRELOAD={library}\"\nEnvironment=\"TOLLFREE_SPIN=off\"\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    assert_eq!(String::from_utf8_lossy(&output.stderr).contains("many units hide /tmp"), library.starts_with("/tmp/"));
}

#[test]
fn a_drop_in_never_names_a_temporary_copy() {
    let installed = Installed::new();
    let library = fs::read(installed.library()).unwrap();
    let is_elsewhere = |folder| fs::read(format!("{folder}/libtollfree.so")).is_ok_and(|other| other == library);
    if needs_that(!["/usr/local/lib", "/usr/lib"].into_iter().any(is_elsewhere), "this build not to be installed") {
        fs::write(installed.library(), "an older build").unwrap();
        let message = refusal(&mut installed.tollfree(&["env", "--systemd"]));
        assert!(message.contains("from another build") && message.contains("tollfree install"), "{message}");
    }
}

#[test]
fn json_has_a_version_and_the_same_variables() {
    let installed = Installed::new();
    let parse = |words: &[&str]| serde_json::from_slice::<Value>(&stdout(&mut installed.tollfree(words))).unwrap();
    let expected = json!({"LD_PRELOAD": installed.library(), "TOLLFREE_ONLY": listed()});
    assert_eq!(parse(&["env", "--json", "--systemd", "--only", AWKWARD]), json!({"version": 1, "variables": expected}));
    // A count of this process's seccomp filters would keep a container, which has its own, in the kernel.
    assert_eq!(parse(&["env", "--json"])["variables"], json!({"LD_PRELOAD": installed.library()}));
}

#[test]
fn a_value_that_the_reader_cannot_hold_is_refused() {
    let installed = Installed::new();
    for (form, name) in [("--json", &b"/\xff"[..]), ("--systemd", b"/\xff"), ("--systemd", "/\u{ffff}".as_bytes())] {
        let message = refusal(installed.tollfree(&["env", form, "--except"]).arg(OsStr::from_bytes(name)));
        assert!(message.contains("TOLLFREE_EXCEPT") && message.contains("UTF-8"), "{message}");
    }
}

#[test]
fn bad_options_and_inherited_variables_are_refused_as_by_run() {
    assert!(refusal(plain(TOLLFREE).args(["env", "--max-memory", "1,500M"])).contains("ambiguous"));
    assert!(refusal(plain(TOLLFREE).arg("env").env("TOLLFREE_SPIN", "maybe")).contains("TOLLFREE_SPIN"));
}
