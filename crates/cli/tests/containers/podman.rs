//! The manual's recipes, and three kinds of image, under Podman with its default seccomp profile and capabilities.

use std::fs;
use std::path::Path;
use std::process::Command;

use tollfree_observe::Snapshot;

use crate::folder::diagnose;
use crate::network::{Namespace, needs_namespaces};
use crate::scene::{Peer, Scene, source};
use crate::support::{Counters, Process, TEST_PROGRAMS, eventually, needs, needs_that, plain, run};

const MANUAL: &str = include_str!("../../../../docs/containers.md");
/// `.ci/static-command` makes it.
const STATIC_TOLLFREE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/tollfree-static");

/// Only what a machine without systemd, or without the right to raise limits, needs.
const SETTINGS: &str = r#"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
[network]
network_backend = "netavark"
"#;
const STORAGE: &str =
    "[storage]\ndriver = 'vfs'\ngraphroot = '/var/lib/containers/storage'\nrunroot = '/run/containers'\n";

/// The Nth shell sample under a heading of the manual.
fn recipe(heading: &str, index: usize) -> &'static str {
    let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").nth(index + 1).unwrap().split("```").next().unwrap()
}

/// A host with a Podman, a `/run` and a `/usr/local` of its own, on which tollfree is installed.
struct Machine {
    host: Namespace,
    scene: Scene,
}

impl Machine {
    fn new() -> Option<Self> {
        let programs = ["podman", "podman-compose", "runc", "catatonit", "musl-gcc", "redis-server", "redis-benchmark"];
        let has_static =
            || needs_that(Path::new(STATIC_TOLLFREE).exists(), "a static tollfree: run .ci/static-command");
        if !(needs_namespaces() && needs(&programs) && has_static()) {
            return None;
        }
        let (host, scene) = (Namespace::new(), Scene::new());
        let settings = scene.make_folder("containers", 0o755);
        scene.scratch.write("containers/containers.conf", SETTINGS);
        scene.scratch.write("containers/storage.conf", STORAGE);
        fs::copy(STATIC_TOLLFREE, scene.scratch.path("tollfree")).unwrap();
        host.sh(&format!(
            "cp /etc/containers/policy.json {0}; mount --bind {0} /etc/containers
            for folder in /run /dev/shm /var/lib /usr/local; do mount -t tmpfs -o mode=755 tmpfs $folder; done
            PATH={1}:$PATH; {2}",
            settings.display(),
            scene.scratch.root().display(),
            recipe("The folder", 0)
        ));
        Some(Self { host, scene })
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let folder = self.scene.scratch.root().display();
        self.host.sh(&format!("cd {folder}; PATH=/usr/local/bin:/usr/bin:$PATH; image=localhost/redis; {script}"))
    }

    fn tollfree(&self) -> Command {
        let mut command = self.host.enter();
        command.arg("/usr/local/bin/tollfree");
        command
    }

    /// Makes an image of these files and nothing else.
    fn import(&self, image: &str, files: &str) {
        self.sh(&format!("tar --create --dereference {files} 2>/dev/null | podman import --quiet - localhost/{image}"));
    }

    /// Makes an image of programs that use glibc, with their libraries and the `/tmp` that such images have.
    fn import_with_libraries(&self, image: &str, programs: &str) {
        let files = format!("$({{ ldd {programs} | grep -o '/.* '; echo {programs}; }} | xargs -n 1 | sort -u)");
        self.import(image, &format!("--no-recursion /tmp {files}"));
    }

    fn with_redis() -> Option<Self> {
        Self::new()
            .inspect(|machine| machine.import_with_libraries("redis", "/usr/bin/redis-server /usr/bin/redis-benchmark"))
    }

    /// The pid of a container's program, which must be confined as Podman's defaults have it.
    fn pid_of(&self, container: &str) -> u32 {
        const NET_ADMIN_PTRACE_OR_ADMIN: u64 = 1 << 12 | 1 << 19 | 1 << 21;
        let pid = self.sh(&format!("podman inspect --type container --format '{{{{.State.Pid}}}}' {container}"));
        let status = fs::read_to_string(format!("/proc/{}/status", pid.trim())).unwrap();
        let field =
            |name| u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim(), 16);
        assert!(field("Seccomp:") == Ok(2) && field("CapBnd:").unwrap() & NET_ADMIN_PTRACE_OR_ADMIN == 0, "{status}");
        pid.trim().parse().unwrap()
    }

    /// Starts the program of an image that is named after it, as the manual's recipe does. It must be pid 1.
    fn start(&self, image: &str, container: &str, options: &str, arguments: &str) -> Peer {
        let mut command = self.host.enter();
        command.args(format!("podman run --interactive --name {container} {options}").split_whitespace());
        command.args("--volume /run/tollfree:/run/tollfree --init --init-path /usr/local/bin/tollfree".split(' '));
        command
            .arg(format!("localhost/{image}"))
            .arg(self.scene.scratch.path(image))
            .args(arguments.split_whitespace());
        let mut process = Process::start(&mut command);
        assert_eq!(process.line(), "ready");
        let pid = self.pid_of(container);
        assert!(fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains(&format!("NSpid:\t{pid}\t1\n")));
        Peer { process, pid }
    }

    fn assert_doctor_sees_gain(&self, peer: &Peer) {
        eventually("doctor sees the gain", || {
            diagnose(&mut self.tollfree(), &peer.pid.to_string()).starts_with("gaining")
        });
    }

    /// Sees that the program in this container has promoted connections, which go on to carry its bytes.
    fn assert_promoted(&self, container: &str, connections: usize) {
        let pid = self.pid_of(container);
        let is_promoted = || Snapshot::of(pid).is_ok() && Counters::of_all(&[pid]).connections(None) == connections;
        eventually("it is promoted", is_promoted);
        let before = Counters::of_all(&[pid]).by_ring();
        eventually("rings carry the bytes", || Counters::of_all(&[pid]).by_ring() > before + 100_000 && is_promoted());
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "podman ps --all; for id in $(podman ps --all --quiet); do podman logs --tail 20 $id; done";
            let _ = self.host.enter().args(["sh", "-c", logs]).status();
        }
        for kind in ["pod", "container"] {
            let _ = self.host.enter().args(["podman", kind, "rm", "--all", "--force", "--time", "0"]).output();
        }
    }
}

#[test]
fn the_recipe_for_podman_and_the_view_from_the_host() {
    let Some(machine) = Machine::with_redis() else { return };
    machine.sh(recipe("Podman", 0));
    machine.assert_promoted("redis", 4);
    let mut shown = String::new();
    // The client replaces its connections now and then.
    eventually("stat and doctor show it", || {
        shown = machine.sh(&format!("{{ {} }} || true", recipe("Podman", 1)));
        shown.contains("promoted") && shown.contains(":6379 > 10.88.0.") && shown.contains("): gaining: ")
    });
    assert!(shown.contains("redis-server"), "{shown}");
}

#[test]
fn the_recipe_for_compose() {
    let Some(machine) = Machine::with_redis() else { return };
    machine.sh(recipe("Compose", 0));
    machine.assert_promoted("example_redis_1", 4);
}

#[test]
fn the_pod_for_kubernetes_as_podman_plays_it() {
    let Some(machine) = Machine::with_redis() else { return };
    machine.sh(&format!("{} podman kube play pod.yaml", recipe("Kubernetes", 0)));
    let ping = "redis-cli -h 127.0.0.1 ping 2>&1 || true";
    eventually("Redis listens", || machine.sh(ping) == "PONG\n");
    let _client =
        Process::start(machine.tollfree().args("run -- redis-benchmark -t get -c 4 -n 1000000000 --csv".split(' ')));
    machine.assert_promoted("redis-redis", 4);
}

/// No folder in the container can be written, apart from the rendezvous folder and `/dev/shm`, which is `noexec`.
const READ_ONLY: &str = "--read-only --read-only-tmpfs=false";

#[test]
fn images_with_glibc_with_musl_and_with_nothing_but_a_program() {
    const IMAGES: [(&str, &str); 3] = [("glibc", ""), ("musl", READ_ONLY), ("empty", READ_ONLY)];
    let Some(machine) = Machine::new() else { return };
    let build =
        |compiler, image, options| machine.scene.compile(compiler, "peer.c", image, options).display().to_string();
    machine.import_with_libraries("glibc", &build("cc", "glibc", &[]));
    machine.import("musl", &format!("{} /lib/ld-musl-x86_64.so.1", build("musl-gcc", "musl", &[])));
    machine.import("empty", &build("cc", "empty", &["-static"]));
    // Each image serves the next, by a published port.
    for (at, (image, options)) in IMAGES.into_iter().enumerate() {
        let options = format!("{options} --user 1001 --publish 800{at}:7000");
        let mut server = machine.start(image, &format!("server{at}"), &options, "serve 0.0.0.0:7000");
        let ((image, options), arguments) = (IMAGES[(at + 1) % 3], format!("connect 10.88.0.1:800{at}"));
        let mut client = machine.start(image, &format!("client{at}"), &format!("{options} --user 1002"), &arguments);
        client.assert_promoted(1);
        server.assert_promoted(1);
        machine.assert_doctor_sees_gain(&server);
        machine.sh(&format!("podman kill server{at}"));
        assert_eq!(machine.sh("ls /run/tollfree"), "");
    }
}

#[test]
fn a_read_only_image_with_nothing_but_a_go_program() {
    let go = format!("{TEST_PROGRAMS}/go/newest/bin/go");
    let Some(machine) = Machine::new().filter(|_| needs(&[&go])) else { return };
    let program = machine.scene.scratch.path("go");
    run(plain(go)
        .envs([("CGO_ENABLED", "0"), ("GOCACHE", &format!("{TEST_PROGRAMS}/go/cache"))])
        .args(["build", "-o"])
        .arg(&program)
        .arg(source("echo.go")));
    machine.import("go", program.to_str().unwrap());
    let server = machine.start("go", "server", &format!("{READ_ONLY} --user 1001 --publish 8000:7000"), "");
    let mut client =
        machine.scene.at(&machine.host).with_folder("/run/tollfree").connect("10.88.0.1:8000 connections=4");
    client.assert_promoted(4);
    machine.assert_promoted("server", 4);
    machine.assert_doctor_sees_gain(&server);
}
