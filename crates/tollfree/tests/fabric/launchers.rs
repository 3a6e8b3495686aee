//! Jobs under real launchers, which reach the hosts through OpenSSH.

use std::fs;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};

use tempfile::TempDir;

use crate::all_to_all;
use crate::hosts::*;
use crate::support::*;

/// An sshd on each of two hosts, with keys and settings of its own.
struct Cluster {
    servers: [process::Child; 2],
    network: Network,
    folder: TempDir,
}

impl Cluster {
    fn new() -> Option<Self> {
        let (network, folder) = (Network::new(2)?, TempDir::new().unwrap());
        let key = folder.path().join("key").display().to_string();
        run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]), "");
        let client =
            format!("IdentityFile {key}\nBatchMode yes\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null");
        fs::write(folder.path().join("config"), client + "\nLogLevel error\n").unwrap();
        let servers = [0, 1].map(|host| {
            // Open MPI tells hosts apart by their names, and sshd insists on a folder in /run.
            let script = format!(
                "hostname host{host} && mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && exec /usr/sbin/sshd -D -f \
                 /dev/null -h {key} -o AuthorizedKeysFile={key}.pub -o StrictModes=no -o ListenAddress={}",
                ip(host)
            );
            let mut command = network.on(host, Command::new("unshare"));
            command.args(["--uts", "--mount", "sh", "-c", &script]).stdin(Stdio::null()).spawn().unwrap()
        });
        let mut cluster = Self { servers, network, folder };
        for server in &mut cluster.servers {
            let table = format!("/proc/{}/net/tcp", server.id());
            eventually(|| {
                assert_eq!(server.try_wait().unwrap(), None, "sshd has ended");
                fs::read_to_string(&table).is_ok_and(|table| table.contains(":0016 00000000:0000 0A"))
            });
        }
        Some(cluster)
    }

    fn ssh(&self) -> String {
        format!("ssh -F {}", self.folder.path().join("config").display())
    }

    /// Runs the exchange with two nodes on each host. `pass` is the launcher's option for a variable.
    fn exchange(&self, mut launcher: Command, pass: &str, role: &Role) -> String {
        let node = role.command("node");
        for (name, value) in node.get_envs() {
            launcher.env(name, value.unwrap()).arg(pass).arg(name);
        }
        launcher.current_dir(self.folder.path()).arg("--").arg(node.get_program()).args(node.get_args());
        let output = run(&mut launcher, "");
        for id in 0..4 {
            assert!(output.contains(&format!("node {id} checked 4 blocks, 2 from other hosts")), "{output}");
        }
        output
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.servers.iter_mut().for_each(|server| drop(server.kill().and_then(|()| server.wait())));
    }
}

/// The command that `cargo build` or `cargo test --workspace` has left beside the tests.
fn tollfree() -> PathBuf {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name("tollfree");
    assert!(path.exists(), "this test needs the command: run `cargo build` first");
    path
}

#[test]
fn launch_starts_a_job_from_a_host_file_in_the_working_directory() {
    let role = role(|_| all_to_all::main().and_then(|()| fs::metadata("hosts")).map(drop).unwrap());
    let Some(cluster) = Cluster::new() else { return };
    fs::write(cluster.folder.path().join("hosts"), format!("{} slots=2\nroot@{} slots=2\n", ip(0), ip(1))).unwrap();
    let mut launcher = cluster.network.on(1, Command::new(tollfree()));
    launcher.env_remove("TOLLFREE_SECRET").args(["launch", "--hostfile", "hosts", "--ssh", &cluster.ssh()]);
    assert!(cluster.exchange(launcher, "--env", &role).contains("\n[3] node 3 checked"));
}

#[test]
fn launch_ends_the_nodes_on_other_hosts_when_one_fails() {
    let Some(cluster) = Cluster::new() else { return };
    let script = "[ $TOLLFREE_NODE = 0 ] && echo $$ >new && mv new pid && exec sleep 1000
        until [ -e pid ]; do sleep 0.05; done; kill -s SEGV $$";
    let mut launcher = cluster.network.on(0, Command::new(tollfree()));
    launcher.args(["launch", "--hosts", &[ip(0), ip(1)].join(","), "--ssh", &cluster.ssh(), "sh", "-c", script]);
    assert_eq!(launcher.current_dir(&cluster.folder).output().unwrap().status.code(), Some(128 + libc::SIGSEGV));
    let pid = fs::read_to_string(cluster.folder.path().join("pid")).unwrap();
    assert!(fs::metadata(format!("/proc/{}", pid.trim())).is_err());
}

#[test]
fn mpirun_starts_a_job() {
    let role = role(|_| all_to_all::main().unwrap());
    let Some(cluster) = Cluster::new() else { return };
    let mut launcher = cluster.network.on(0, Command::new("mpirun"));
    launcher.env("TOLLFREE_ROOT", address(0)).args(["-x", "TOLLFREE_ROOT", "-x", "TOLLFREE_SECRET"]);
    launcher.args(["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", &cluster.ssh()]);
    launcher.args(["--host", &format!("{}:2,{}:2", ip(0), ip(1))]);
    cluster.exchange(launcher, "-x", &role);
}
