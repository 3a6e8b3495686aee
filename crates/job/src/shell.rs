//! What a node's shell reads from its standard input. So the secret is in no list of arguments, and a host needs
//! nothing but `sh` and the program.
//!
//! That input then stays open for as long as the node is to run. When the input ends, the node's process group gets SIGTERM, and
//! SIGKILL once the program has gone or five seconds have passed.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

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

/// One word for a POSIX shell or fish, which gets back exactly these bytes.
pub fn quote(word: &OsStr) -> Vec<u8> {
    let mut quoted = vec![b'\''];
    for &byte in word.as_bytes() {
        match byte {
            // A backslash goes outside the quotes too, because fish reads it as an escape inside them.
            b'\'' | b'\\' => quoted.extend([b'\'', b'\\', byte, b'\'']),
            _ => quoted.push(byte),
        }
    }
    quoted.push(b'\'');
    quoted
}

/// Whether a shell takes `name` for a variable's.
pub fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// The script, which first prints `greeting`. The braces make the shell read all of it before it runs any.
pub fn script(greeting: Option<&str>, dir: &Path, variables: &[(String, OsString)], command: &[OsString]) -> Vec<u8> {
    let echo = greeting.map(|line| [b"echo ", &quote(line.as_ref())[..], b"\n"].concat()).unwrap_or_default();
    // With `./` before it, a relative path is neither an option nor looked for on CDPATH.
    let dir = quote(Path::new(".").join(dir).as_os_str());
    let mut script = [b"{\n", &echo[..], b"cd ", &dir[..], b" || exit 125\n", WATCHER.as_bytes()].concat();
    // These stay outside the subshell, whose whole text bash prints if a signal ends it.
    for (name, value) in variables {
        script.extend([b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat());
    }
    script.extend(b"(\nexec");
    command.iter().for_each(|word| script.extend([b" ", &quote(word)[..]].concat()));
    script.extend(b"\n)\nexit\n}\n");
    script
}
