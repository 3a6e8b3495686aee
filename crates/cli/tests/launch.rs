//! `tollfree launch`, with a stand-in for ssh that stays on this host. The `fabric` tests of `tollfree` use a real one.

mod support;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use rustix::process::Signal;
use support::{Process, Scratch, TOLLFREE, eventually, run};

/// Like ssh, it passes on none of the environment. It tells the node its host.
const SSH: &str = r#"sh -c 'exec env -i PATH="$PATH" HOST="$0" "$1"'"#;

fn launch(hosts: &str, options: &[&str], script: &str) -> Command {
    let mut command = Command::new(TOLLFREE);
    command.env_remove("TOLLFREE_SECRET").args(["launch", "--ssh", SSH, "--hosts", hosts]).args(options);
    command.args(["--", "sh", "-c", script, "sh"]);
    command
}

fn sorted(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    lines
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn each_node_gets_its_host_number_root_and_folder() {
    let (folder, script) = (Scratch::new(), "echo $HOST $TOLLFREE_NODE/$TOLLFREE_NODES $TOLLFREE_ROOT; cat - mark");
    folder.write("mark", "no newline");
    let output = run(launch("a,me@b", &["--root", "a:7000"], script).current_dir(folder.root()));
    assert_eq!(sorted(&output), ["[0] a 0/2 a:7000", "[0] no newline", "[1] me@b 1/2 a:7000", "[1] no newline"]);
}

#[test]
fn a_job_has_a_secret_of_its_own_which_is_in_no_list_of_arguments() {
    let mut job = Process::start(&mut launch("127.0.0.1,127.0.0.1", &[], "echo $TOLLFREE_SECRET; sleep 100"));
    let [secret, same] = [(); 2].map(|()| job.line()[4..].to_owned());
    assert!(secret == same && secret.len() == 32);
    let mut lists = fs::read_dir("/proc").unwrap().flat_map(|entry| fs::read(entry.unwrap().path().join("cmdline")));
    assert!(!lists.any(|list| String::from_utf8_lossy(&list).contains(&secret)));

    let mut another = launch("127.0.0.1", &[], "echo $TOLLFREE_SECRET");
    assert!(!run(&mut another).contains(&secret));
    assert_eq!(run(another.env("TOLLFREE_SECRET", "the-users-own-secret")).trim(), "[0] the-users-own-secret");
}

#[test]
fn bash_does_not_print_the_secret_of_a_node_that_is_killed() {
    let mut command = Command::new(TOLLFREE);
    command.env("TOLLFREE_SECRET", "the-users-own-secret").args(["launch", "--ssh", "sh -c 'exec bash --posix'"]);
    let mut job = Process::start(command.args(["--hosts", "127.0.0.1", "--", "sh", "-c", "kill -s KILL $$"]));
    assert_eq!(job.wait().0.code(), Some(137));
    assert!(job.errors().contains("Killed") && !job.errors().contains("own-secret"), "{}", job.errors());
}

#[test]
fn output_that_is_lost_fails_the_job() {
    let folder = Scratch::new();
    std::os::unix::fs::symlink("/dev/full", folder.path("0.out")).unwrap();
    let mut job = Process::start(launch("127.0.0.1", &["--output", "."], "echo text").current_dir(folder.root()));
    assert_eq!(job.wait().0.code(), Some(125));
    assert!(job.errors().contains("node 0's output is lost: No space left"), "{}", job.errors());
}

#[test]
fn arguments_variables_and_the_folder_stay_text() {
    let (scratch, nasty) = (Scratch::new(), &b"-' \"$(exit 1)`exit 1`\\'\n}\n*;\xff"[..]);
    let (text, logs) = (OsStr::from_bytes(nasty), scratch.path("logs/new"));
    fs::create_dir(scratch.root().join(text)).unwrap();
    let mut command = Command::new(TOLLFREE);
    command.current_dir(scratch.root()).env("PASSED", text).args(["launch", "--ssh", SSH, "--hosts", "127.0.0.1"]);
    for option in [&b"--dir="[..], b"--env=GIVEN=="] {
        command.arg(OsStr::from_bytes(&[option, nasty].concat()));
    }
    command.args(["--env", "PASSED", "--output"]).arg(&logs);
    command.args(["--", "sh", "-c", r#"printf %s "$1" "$2" "$PASSED" "$GIVEN"; printf %s "${PWD##*/}" >&2"#, "sh", ""]);
    assert_eq!(run(command.arg(text)), "");
    assert_eq!(fs::read(logs.join("0.out")).unwrap(), [nasty, nasty, b"=", nasty].concat());
    assert_eq!(fs::read(logs.join("0.err")).unwrap(), nasty);
}

#[test]
fn long_lines_of_many_nodes_never_mix() {
    let script = "for line in 1 2 3; do head -c 100000 /dev/zero | tr '\\0' $TOLLFREE_NODE; echo; done";
    let output = run(&mut launch(&["127.0.0.1"; 8].join(","), &[], script));
    let expected: Vec<_> =
        (0..24).map(|line| line / 3).map(|id| format!("[{id}] {}", id.to_string().repeat(100_000))).collect();
    assert!(sorted(&output) == expected);
}

#[test]
fn a_failure_ends_the_others_unless_they_are_to_keep_going() {
    let script = "[ $TOLLFREE_NODE = 1 ] && exit 7; until [ -e go ]; do sleep 0.05; done; echo done";
    let folder = Scratch::new();
    let start = |options| Process::start(launch("127.0.0.1,127.0.0.2", options, script).current_dir(folder.root()));
    let mut job = start(&[]);
    let (status, output) = job.wait();
    assert_eq!((status.code(), &*output), (Some(7), ""));
    assert!(job.errors().contains("node 1 on 127.0.0.2 ended with status 7") && !job.errors().contains("node 0"));

    let mut job = start(&["--keep-going"]);
    eventually("the failure's report", || job.errors().contains("node 1"));
    folder.write("go", "");
    let (status, output) = job.wait();
    assert_eq!((status.code(), output.trim()), (Some(7), "[0] done"));
}

#[test]
fn killing_the_launcher_ends_even_a_node_that_ignores_sigterm_and_its_children() {
    let mut job = Process::start(&mut launch("127.0.0.1", &[], "trap '' TERM; sleep 1000 & echo $$ $!; wait"));
    let line = job.line();
    let processes = || line.split(' ').skip(1);
    assert_eq!(processes().filter(|pid| is_running(pid)).count(), 2);
    job.signal(Signal::KILL);
    eventually("the node's end", || !processes().any(is_running));
}

#[test]
fn many_nodes_on_one_host_log_in_a_few_at_a_time_and_then_all_run_together() {
    // Like sshd, it refuses a login while ten others are under way. Like some start-up files, it prints something.
    let ssh = r#"sh -c 'mkdir logins/$$; sleep 0.3; [ $(ls logins | wc -l) -le 10 ] || exit 255
                        rmdir logins/$$; printf "welcome, "; exec sh'"#;
    let script = "touch nodes/$TOLLFREE_NODE; until [ $(ls nodes | wc -l) = 20 ]; do sleep 0.2; done; echo all";
    let folder = Scratch::new();
    ["logins", "nodes"].into_iter().for_each(|name| fs::create_dir(folder.path(name)).unwrap());
    let hosts = ["127.0.0.1", "me@127.0.0.1"].repeat(10).join(",");
    let mut command = Command::new(TOLLFREE);
    command.args(["launch", "--ssh", ssh, "--hosts", &hosts, "--", "sh", "-c", script]).current_dir(folder.root());
    let expected: String = (0..20).map(|id| format!("[{id}] welcome, all\n")).collect();
    assert_eq!(sorted(&run(&mut command)), sorted(&expected));
}

#[test]
fn failed_logins_make_way_for_the_others_or_end_the_job() {
    for (options, all_are_tried) in [(&["--keep-going"][..], true), (&[], false)] {
        let mut command = Command::new(TOLLFREE);
        let hosts = ["127.0.0.1"; 200].join(",");
        command.args(["launch", "--ssh", "sh -c 'echo tried; exit 255'", "--hosts", &hosts]).args(options);
        let (status, output) = Process::start(command.args(["--", "true"])).wait();
        assert_eq!((status.code(), output.lines().count() == 200), (Some(255), all_are_tried));
    }
}

#[test]
fn mistakes_are_explained() {
    for (hosts, options, status, words) in [
        (",", &[][..], 125, "--hosts: there is no host"),
        ("127.0.0.1,192.0.2.1", &[], 125, "which 192.0.2.1 cannot reach: give node 0's address with --root"),
        ("a,b", &["--root", "a:65535"], 125, "a port from 1 to 65534"),
        ("127.0.0.1", &["--env", "A B=1"], 125, "\"A B\" is not the name of a variable"),
        ("127.0.0.1", &["--env", "NEVER_SET"], 125, "NEVER_SET is not set here"),
        ("127.0.0.1", &["--output", "/dev/null/logs"], 125, "cannot create '/dev/null/logs/0.out'"),
        ("127.0.0.1", &["--dir", "/no/such/folder"], 125, "/no/such/folder"),
        ("127.0.0.1", &["--", "no-such-program"], 127, "no-such-program: not found"),
    ] {
        let mut job = Process::start(&mut launch(hosts, options, "true"));
        assert_eq!(job.wait().0.code(), Some(status), "{}", job.errors());
        assert!(job.errors().contains(words), "{}", job.errors());
    }
}
