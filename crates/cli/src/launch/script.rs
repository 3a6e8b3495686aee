//! What a node's shell reads from its standard input. So the secret is in no list of arguments, and a host needs
//! nothing but `sh` and the program.
//!
//! That input then stays open for as long as the node is to run. When the input ends, the node's process group gets SIGTERM, and
//! SIGKILL once the program has gone or five seconds have passed.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::Child;
use std::sync::mpsc;
use std::thread;

use crate::text::quote;

/// The shell outlives SIGTERM, so that it can pass on the program's status.
const WATCHER: &str = "exec 3<&0 </dev/null
(
trap '' TERM
read -r _ <&3
kill -s TERM 0
for _ in 1 2 3 4 5; do kill -s 0 $$ && sleep 1; done
kill -s KILL 0
) >/dev/null 2>&1 &
exec 3<&-
trap : TERM
";

/// The line that a node's shell prints first, to say that its login is over. It is taken out of the node's output.
pub const GREETING: &[u8] = b"tollfree: the node's shell has started";

/// The braces make the shell read all of it before it runs any.
pub fn write<'a>(dir: &Path, variables: impl Iterator<Item = &'a (String, OsString)>, command: &[OsString]) -> Vec<u8> {
    // With `./` before it, a relative path is neither an option nor looked for on CDPATH.
    let dir = quote(Path::new(".").join(dir).as_os_str());
    let mut script = [b"{\necho \"", GREETING, b"\"\ncd ", &dir[..], b" || exit 125\n", WATCHER.as_bytes()].concat();
    // These stay outside the subshell, whose whole text bash prints if a signal ends it.
    for (name, value) in variables {
        script.extend([b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat());
    }
    script.extend(b"(\nexec");
    command.iter().for_each(|word| script.extend([b" ", &quote(word)[..]].concat()));
    script.extend(b"\n)\nexit\n}\n");
    script
}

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
