//! The manual's recipes, and three kinds of image, under Podman with its default seccomp profile and capabilities.

use std::fs;
use std::path::Path;
use std::process::Command;

use tollfree_observe::Snapshot;

use crate::folder::diagnose;
use crate::network::{Namespace, needs_namespaces};
use crate::scene::{Peer, Scene};
use crate::support::{Counters, Process, eventually, needs, needs_that};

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

    /// Sees that Redis in this container has promoted connections, which go on to carry its bytes.
    fn assert_promoted(&self, container: &str, connections: usize) {
        let pid = self.pid_of(container);
        let is_promoted = || Snapshot::of(pid).is_ok() && Counters::of_all(&[pid]).connections(None) == connections;
        eventually("Redis is promoted", is_promoted);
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
        shown.contains("promoted") && shown.contains(":6379 > 10.88.0.") && shown.contains("saving it crossings")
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

#[test]
fn images_with_glibc_with_musl_and_with_nothing_but_a_program() {
    const IMAGES: [&str; 3] = ["glibc", "musl", "empty"];
    let Some(machine) = Machine::new() else { return };
    let path = |image: &str| machine.scene.scratch.path(image).display().to_string();
    for (image, compiler, options) in
        [("glibc", "cc", &[][..]), ("musl", "musl-gcc", &[]), ("empty", "cc", &["-static"])]
    {
        machine.scene.compile(compiler, "peer.c", image, options);
    }
    machine.import_with_libraries("glibc", &path("glibc"));
    machine.import("musl", &format!("{} /lib/ld-musl-x86_64.so.1", path("musl")));
    machine.import("empty", &path("empty"));
    let start = |image: &str, name: &str, options: &str, arguments: &str| {
        let mut command = machine.host.enter();
        command.args(format!("podman run --interactive --name {name} {options}").split(' '));
        command.args("--volume /run/tollfree:/run/tollfree --init --init-path /usr/local/bin/tollfree".split(' '));
        let mut process =
            Process::start(command.arg(format!("localhost/{image}")).arg(path(image)).args(arguments.split(' ')));
        assert_eq!(process.line(), "ready");
        Peer { process, pid: machine.pid_of(name) }
    };
    // Each image serves the next, by a published port.
    for (at, image) in IMAGES.into_iter().enumerate() {
        let mut server =
            start(image, &format!("server{at}"), &format!("--user 1001 --publish 800{at}:7000"), "serve 0.0.0.0:7000");
        let mut client =
            start(IMAGES[(at + 1) % 3], &format!("client{at}"), "--user 1002", &format!("connect 10.88.0.1:800{at}"));
        client.assert_promoted(1);
        server.assert_promoted(1);
        eventually("doctor sees the gain", || {
            diagnose(&mut machine.tollfree(), &server.pid.to_string()).starts_with("gaining")
        });
        machine.sh(&format!("podman kill server{at}"));
        assert_eq!(machine.sh("ls /run/tollfree"), "");
    }
}
