//! Where the nodes' output goes: to files of their own, or line by line to this process's, after the node's number.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Child;
use std::thread::{self, Scope, ScopedJoinHandle};

use super::script::GREETING;
use crate::failure;

/// A longer line is printed in parts.
const LONGEST: u64 = 1 << 20;

/// Where one node's standard output and error go.
pub struct Sinks {
    id: usize,
    files: [Option<File>; 2],
}

impl Sinks {
    /// Makes every file before any node starts.
    pub fn open(folder: Option<&Path>, count: usize) -> Result<Vec<Self>, String> {
        let create = |id: usize, ending: &str| {
            let Some(folder) = folder else { return Ok(None) };
            let path = folder.join(format!("{id}.{ending}"));
            let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
            file.map(Some).map_err(|error| format!("cannot create '{}': {error}", path.display()))
        };
        (0..count).map(|id| Ok(Self { id, files: [create(id, "out")?, create(id, "err")?] })).collect()
    }

    /// Starts copying. If a sink fails, the node's next writes there fail too, and its thread returns false.
    ///
    /// `on_login` is called once the node's shell has started, or its output has ended.
    pub fn gather<'a>(
        self,
        scope: &'a Scope<'a, '_>,
        ssh: &mut Child,
        on_login: impl FnOnce() + Send + 'a,
    ) -> io::Result<[ScopedJoinHandle<'a, bool>; 2]> {
        let Self { id, files: [out, err] } = self;
        let (stdout, stderr) = ssh.stdout.take().zip(ssh.stderr.take()).expect("they are piped");
        Ok([
            thread::Builder::new()
                .spawn_scoped(scope, move || carry(id, without_greeting(stdout, on_login), out, io::stdout()))?,
            thread::Builder::new().spawn_scoped(scope, move || carry(id, stderr, err, io::stderr()))?,
        ])
    }
}

/// Waits for the greeting. What the login shell's own start-up files printed before it stays in the output.
fn without_greeting(source: impl Read, on_login: impl FnOnce()) -> impl Read {
    let (mut source, mut earlier) = (BufReader::new(source), Vec::new());
    // A failure to read comes up again when the rest is copied.
    while let Ok(1..) = source.by_ref().take(LONGEST - earlier.len() as u64).read_until(b'\n', &mut earlier) {
        if let Some(before) = earlier.trim_ascii_end().strip_suffix(GREETING.as_bytes()) {
            earlier.truncate(before.len());
            break;
        }
    }
    on_login();
    io::Cursor::new(earlier).chain(source)
}

fn carry(id: usize, mut source: impl Read, file: Option<File>, shared: impl Write) -> bool {
    let copied = match file {
        Some(mut file) => io::copy(&mut source, &mut file).map(drop),
        None => label(id, source, shared),
    };
    let loss = copied.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
    loss.inspect(|error| failure::warn(format!("some of node {id}'s output is lost: {error}"))).is_none()
}

/// One `write_all` holds the stream's lock throughout, so the nodes' lines never mix.
fn label(id: usize, source: impl Read, mut shared: impl Write) -> io::Result<()> {
    let mut source = BufReader::new(source);
    loop {
        let mut line = format!("[{id}] ").into_bytes();
        if source.by_ref().take(LONGEST).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
        shared.write_all(&line)?;
    }
}
