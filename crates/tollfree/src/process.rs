//! Child processes, started from the standard library's [`Command`](std::process::Command).
//!
//! ```
//! use std::process::{Command, Stdio};
//! use tollfree::process::Child;
//!
//! let child = Child::spawn(Command::new("echo").arg("hello").stdout(Stdio::piped()))?;
//! assert_eq!(child.wait_with_output()?.stdout, b"hello\n");
//! # std::io::Result::Ok(())
//! ```

pub use tollfree_runtime::Child;
