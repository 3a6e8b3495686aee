//! The programs at the two ends, and the folder in which they meet.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tollfree_observe::{Reason, Snapshot};

use crate::network::Namespace;
use crate::support::{Counters, Process, STRICT, Scratch, children, eventually, plain, run};

/// The default size of a message of `peer.c`.
pub const MESSAGE: u64 = 64;

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/containers/sources").join(name)
}

/// A test's files: the library, `peer.c` and a rendezvous folder, all within every user's reach.
pub struct Scene {
    pub scratch: Scratch,
    pub folder: PathBuf,
}

/// How a program is started.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    scene: &'a Scene,
    inside: &'a Namespace,
    /// `TOLLFREE_RENDEZVOUS`, or `None` for a program that is not launched.
    folder: Option<&'a Path>,
    user: Option<u32>,
    wrapper: &'a [&'a str],
}

impl Scene {
    pub fn new() -> Self {
        let scratch = Scratch::new();
        scratch.write("libtollfree.so", fs::read(env!("EMBEDDED_LIBRARY")).unwrap());
        let mut scene = Self { scratch, folder: PathBuf::new() };
        scene.folder = scene.make_folder("meet", 0o1777);
        scene.compile("cc", "peer.c", "peer", &[]);
        scene
    }

    pub fn compile(&self, compiler: &str, name: &str, output: &str, options: &[&str]) -> PathBuf {
        let path = self.scratch.path(output);
        let mut command = plain(compiler);
        run(command
            .args(["-std=c11", "-D_GNU_SOURCE", "-O1"])
            .args(STRICT)
            .args(options)
            .arg(source(name))
            .arg("-o")
            .arg(&path));
        path
    }

    pub fn make_folder(&self, name: &str, mode: u32) -> PathBuf {
        let path = self.scratch.path(name);
        fs::create_dir(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    }

    /// A launched program of root's, with the scene's folder.
    pub fn at<'a>(&'a self, inside: &'a Namespace) -> Start<'a> {
        Start { scene: self, inside, folder: Some(&self.folder), user: None, wrapper: &[] }
    }

    /// The names in its folder.
    pub fn names(&self) -> Vec<String> {
        fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

impl<'a> Start<'a> {
    pub fn with_folder(self, folder: &'a (impl AsRef<Path> + ?Sized)) -> Self {
        Self { folder: Some(folder.as_ref()), ..self }
    }

    pub fn unlaunched(self) -> Self {
        Self { folder: None, ..self }
    }

    /// As this user, with user, pid, mount, IPC and time namespaces of its own, and a umask that keeps others out.
    pub fn isolated(self, user: u32) -> Self {
        Self { user: Some(user), ..self }
    }

    /// Under a program that executes its arguments, such as `env` or `taskset`.
    pub fn under(self, wrapper: &'a [&'a str]) -> Self {
        Self { wrapper, ..self }
    }

    pub fn command(self, program: &str) -> Command {
        let mut command = self.inside.enter();
        if let Some(user) = self.user {
            command.args(format!("setpriv --reuid {user} --regid {user} --clear-groups").split(' '));
            command.args("unshare --map-root-user --pid --fork --mount-proc --ipc --time --monotonic".split(' '));
            command.args([&(1000 * user).to_string(), "sh", "-c", "umask 77; exec \"$@\"", "sh"]);
        }
        command.args(self.wrapper).arg("env");
        if let Some(folder) = self.folder {
            command.arg(format!("TOLLFREE_RENDEZVOUS={}", folder.display()));
            command.arg(format!("LD_PRELOAD={}", self.scene.scratch.path("libtollfree.so").display()));
        }
        command.arg(self.scene.scratch.path(program));
        command
    }

    /// `arguments` are the address and the options of `peer.c`.
    pub fn serve(self, arguments: &str) -> Peer {
        self.start("peer", &format!("serve {arguments}"))
    }

    pub fn connect(self, arguments: &str) -> Peer {
        self.start("peer", &format!("connect {arguments}"))
    }

    pub fn start(self, program: &str, arguments: &str) -> Peer {
        let mut process = Process::start(self.command(program).args(arguments.split_whitespace()));
        assert_eq!(process.line(), "ready");
        let pid = if self.user.is_some() { children(process.pid())[0] } else { process.pid() };
        Peer { process, pid }
    }
}

/// A running `peer.c`.
pub struct Peer {
    pub process: Process,
    pub pid: u32,
}

impl Peer {
    /// Its first connection's own address, its peer's and its original destination.
    pub fn addresses(&mut self) -> Vec<String> {
        self.process.ask("").split(' ').skip(1).map(String::from).collect()
    }

    /// The fewest bytes that any of its connections has carried, all of them checked.
    pub fn carried(&mut self) -> u64 {
        self.process.ask("").split(' ').next().unwrap().parse().unwrap()
    }

    /// Waits until each connection has carried this many more bytes.
    pub fn advance(&mut self, bytes: u64) {
        let goal = self.carried() + bytes;
        eventually("the streams go on", || self.carried() >= goal);
    }

    /// Its counters, and its children's.
    pub fn counters(&self) -> Counters {
        Counters::of_all(&[vec![self.pid], children(self.pid)].concat())
    }

    /// Waits until rings have carried bytes on this many connections, and sees that they go on doing so.
    #[track_caller]
    pub fn assert_promoted(&mut self, connections: usize) {
        eventually("the connections are promoted", || {
            assert!(!self.process.has_ended());
            self.counters().connections(None) == connections
        });
        let (before, more) = (self.counters().by_ring(), 20 * MESSAGE);
        eventually("rings carry the bytes", || {
            self.carried();
            self.counters().by_ring() > before + connections as u64 * more
        });
        assert_eq!(self.counters().connections(None), connections);
    }

    /// Lets each connection pass many checkpoints, and sees that no ring was used and that one of these reasons is given.
    #[track_caller]
    pub fn assert_stays_in_kernel(&mut self, messages: u64, reasons: &[Reason]) {
        self.advance(messages * MESSAGE);
        eventually("each connection gives the reason", || {
            let Snapshot { totals, connections, .. } = Snapshot::of(self.pid).unwrap().unwrap();
            assert_eq!(totals.by_ring(), 0, "{connections:?}");
            let mut given = connections.iter().map(|open| open.reason);
            !connections.is_empty() && given.all(|reason| reason.is_some_and(|reason| reasons.contains(&reason)))
        });
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // A pid 1 ignores SIGTERM.
        self.process.kill();
    }
}
