//! Feeding a node's shell its script, which `tollfree_job::shell` writes.

use std::io::{self, Write};
use std::process::Child;
use std::sync::mpsc;
use std::thread;

/// The line that a node's shell prints first, to say that its login is over. It is taken out of the node's output.
pub const GREETING: &str = "tollfree: the node's shell has started";

/// Holds a node's standard input open until it is dropped.
pub struct InputGuard {
    _line: mpsc::Sender<()>,
}

impl InputGuard {
    /// Sends the script from a thread, since a long one waits for its host to answer.
    pub fn feed(ssh: &mut Child, script: Vec<u8>) -> io::Result<Self> {
        let (mut input, (line, is_cut)) = (ssh.stdin.take().expect("it is piped"), mpsc::channel());
        // If the write fails, ssh has ended, and its status says why.
        thread::Builder::new().spawn(move || input.write_all(&script).map(|()| is_cut.recv()))?;
        Ok(Self { _line: line })
    }
}
