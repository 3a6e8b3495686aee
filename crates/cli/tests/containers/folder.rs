//! Choosing the folder, refusing a bad one, and keeping a good one empty.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tollfree_observe::Reason;

use crate::network::{Namespace, needs_namespaces, two_containers};
use crate::scene::Scene;
use crate::support::{Process, TOLLFREE, eventually, plain, run};

/// A command's status, output and errors.
fn attempt(command: &mut Command) -> (i32, String, String) {
    let mut process = Process::start(command);
    let (status, output) = process.wait();
    (status.code().unwrap(), output, process.errors())
}

/// What `doctor` says of a subject: its verdict, and each finding's cause and evidence.
pub fn diagnose(tollfree: &mut Command, subject: &str) -> String {
    let report: Value =
        serde_json::from_str(&attempt(tollfree.args(["doctor", "--json", "--for", "200ms", subject])).1).unwrap();
    let finding = |finding: &Value| format!("; {}: {}", finding["cause"].as_str().unwrap(), finding["evidence"]);
    report["verdict"].as_str().unwrap().to_owned()
        + &report["findings"].as_array().unwrap().iter().map(finding).collect::<String>()
}

/// Makes folders that cannot be used in a namespace. Each comes with its reason, and a part of what `run` says.
fn bad_folders(scene: &Scene, inside: &Namespace) -> [(String, Reason, &'static str); 4] {
    let path = |name| scene.scratch.path(name).to_str().unwrap().to_owned();
    scene.make_folder("unsafe", 0o777);
    scene.make_folder("read-only", 0o1777);
    inside.sh(&format!("mount --bind -o ro {0} {0}", path("read-only")));
    [
        (path("missing"), Reason::FolderMissing, "does not exist"),
        (path("peer"), Reason::FolderMissing, "not a folder"),
        (path("read-only"), Reason::FolderReadOnly, "read-only"),
        (path("unsafe"), Reason::FolderUnsafe, "unsafe"),
    ]
}

#[test]
fn run_refuses_a_bad_folder_that_was_named_and_doctor_gives_the_cause() {
    if !needs_namespaces() {
        return;
    }
    let (scene, inside) = (Scene::new(), Namespace::new());
    for (folder, _, cause) in bad_folders(&scene, &inside) {
        let with_variable = || {
            let mut command = inside.enter();
            command.env("TOLLFREE_RENDEZVOUS", &folder).arg(TOLLFREE);
            command
        };
        let by_option = attempt(inside.enter().args([TOLLFREE, "run", "--rendezvous", &folder, "--", "echo", "ran"]));
        assert_eq!(attempt(with_variable().args(["run", "--", "echo", "ran"])), by_option);
        let (status, output, errors) = by_option;
        assert!(status == 125 && output.is_empty() && errors.contains(&folder) && errors.contains(cause), "{errors}");
        let report = diagnose(&mut with_variable(), "true");
        assert!(report.contains("; rendezvous: ") && report.contains(cause), "{report}");
    }
}

#[test]
fn a_bad_folder_leaves_connections_in_the_kernel_and_doctor_gives_the_cause() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    for (port, (folder, reason, cause)) in (7000..).zip(bad_folders(&scene, &a)) {
        let address = format!("10.0.0.3:{port} pause_us=100");
        let _server = scene.at(&b).with_folder(&folder).serve(&address);
        let mut client = scene.at(&a).with_folder(&folder).connect(&address);
        client.assert_stays_in_kernel(200, &[reason]);
        let report = diagnose(&mut plain(TOLLFREE), &client.pid.to_string());
        assert!(report.starts_with("no-gain; rendezvous: ") && report.contains(cause), "{report}");
    }
}

#[test]
fn the_option_takes_relative_and_long_paths_and_names_what_it_cannot_take() {
    let scratch = crate::support::Scratch::new();
    let shown = |value: &str| {
        let mut command = plain(TOLLFREE);
        attempt(command.current_dir(scratch.root()).args([
            "run",
            "--rendezvous",
            value,
            "--",
            "printenv",
            "TOLLFREE_RENDEZVOUS",
        ]))
    };
    for name in ["a folder, with spaces", "off", &"long".repeat(40)] {
        fs::create_dir(scratch.path(name)).unwrap();
        assert_eq!(shown(&format!("./{name}")).1.trim_end(), scratch.path(name).to_str().unwrap());
    }
    assert_eq!(shown("OFF").1, "off\n");
    for (value, fix) in [("~/meet", "$HOME"), ("", "write a folder's path"), (&"long".repeat(70), "255 bytes")] {
        let (status, _, errors) = shown(value);
        assert!(status == 125 && errors.contains(fix), "{errors}");
    }
    let (status, _, errors) = attempt(plain(TOLLFREE).env("TOLLFREE_RENDEZVOUS", "meet").args(["run", "--", "true"]));
    assert!(status == 125 && errors.contains("TOLLFREE_RENDEZVOUS") && errors.contains("starts with /"), "{errors}");
}

#[test]
fn a_path_longer_than_a_sockets_address_will_do() {
    if needs_namespaces() {
        let (scene, (_host, a, b)) = (Scene::new(), two_containers());
        let folder = scene.make_folder(&"long".repeat(40), 0o1777);
        let _server = scene.at(&b).with_folder(&folder).serve("10.0.0.3:7000");
        scene.at(&a).with_folder(&folder).connect("10.0.0.3:7000").assert_promoted(1);
    }
}

#[test]
fn install_makes_the_default_folder_which_then_needs_no_setting() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    let (run_folder, prefix) = (scene.make_folder("run", 0o755), scene.scratch.path("prefix"));
    [&a, &b].iter().for_each(|inside| _ = inside.sh(&format!("mount --bind {} /run", run_folder.display())));
    let pair = |port| {
        let address = format!("10.0.0.3:{port}");
        (scene.at(&b).with_folder("").serve(&address), scene.at(&a).with_folder("").connect(&address))
    };
    pair(7000).1.assert_stays_in_kernel(200, &[Reason::NotLocal]);

    // One that is unsafe stops no program, since none has named it.
    a.sh("mkdir -m 777 /run/tollfree");
    run(a.enter().args([TOLLFREE, "run", "--", "true"]));
    assert!(diagnose(a.enter().arg(TOLLFREE), "true").contains("; default-rendezvous: "));

    run(a.enter().args([TOLLFREE, "install", "--rendezvous", "--prefix"]).arg(&prefix));
    pair(7001).1.assert_promoted(1);
    a.sh("rmdir /run/tollfree");
    if crate::support::needs(&["systemd-tmpfiles"]) {
        run(a.enter().args(["systemd-tmpfiles", "--create"]).arg(prefix.join("lib/tmpfiles.d/tollfree.conf")));
        assert_eq!(a.sh("stat -c %a /run/tollfree"), "1777\n");
    }
}

#[test]
fn what_a_killed_container_leaves_is_swept_and_nothing_else_is() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    drop(UnixListener::bind(scene.folder.join("other.sock")).unwrap());
    let _live = UnixListener::bind(scene.folder.join("tollfree-unix-1")).unwrap();
    fs::write(scene.folder.join("tollfree-notes"), "").unwrap();
    let _server = scene.at(&b).unlaunched().serve("10.0.0.3:7000");
    let leave_names = || {
        // A name lasts for many calls where nobody answers, and the client is killed once it is seen stopped with one.
        let client = scene
            .at(&a)
            .under(&["env", "TOLLFREE_PROMOTE_AFTER=8"])
            .connect("10.0.0.3:7000 connections=8 pause_us=500");
        eventually("it has a name", || {
            client.process.signal(Signal::STOP);
            eventually("it stops", || {
                fs::read_to_string(format!("/proc/{}/stat", client.pid)).unwrap().contains(") T ")
            });
            scene.names().len() > 3 || (client.process.signal(Signal::CONT), false).1
        });
        drop(client);
    };
    let assert_swept = || {
        let mut names = scene.names();
        names.sort();
        assert_eq!(names, ["other.sock", "tollfree-notes", "tollfree-unix-1"]);
    };
    leave_names();
    run(plain(TOLLFREE).arg("run").arg("--rendezvous").arg(&scene.folder).args(["--", "true"]));
    assert_swept();

    leave_names();
    let _server = scene.at(&b).serve("10.0.0.3:7001");
    let mut client = scene.at(&a).connect("10.0.0.3:7001");
    client.assert_promoted(1);
    assert_swept();
}

#[test]
fn the_folder_does_not_grow_with_peers_that_never_answer() {
    const CONNECTIONS: usize = 20;
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    let _server = scene.at(&b).unlaunched().serve("10.0.0.3:7000");
    // Each exits at another point of its search, without closing a socket.
    for messages in [70, 100, 130, 200, 400] {
        let mut command = scene.at(&a).command("peer");
        let mut client =
            Process::start(command.args(["connect", "10.0.0.3:7000", &format!("connections={CONNECTIONS}")]));
        assert_eq!(client.line(), "ready");
        eventually("the streams go on", || {
            // A listing is no snapshot, and may show both a name and the one that replaces it.
            assert!(scene.names().len() <= 2 * CONNECTIONS);
            client.ask("").split(' ').next().unwrap().parse::<u64>().unwrap() > messages * crate::scene::MESSAGE
        });
        client.finish();
        assert_eq!(scene.names(), [""; 0]);
    }
}
