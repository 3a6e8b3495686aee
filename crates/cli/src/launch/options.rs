//! The options of `launch`.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::hosts::{self, Host};

/// What follows `tollfree launch`.
#[derive(Args)]
#[command(override_usage = "tollfree launch [OPTIONS] <--hosts <HOST,...>|--hostfile <FILE>> -- PROGRAM [ARG]...")]
#[command(group(ArgGroup::new("where").required(true)))]
pub struct Options {
    /// Start a node on each of these, in order; a host may have USER@ before it, and may be repeated
    #[arg(long, value_name = "HOST,...", group = "where")]
    hosts: Option<String>,

    /// Take the hosts from a file with one on each line, which `slots=N` may follow
    #[arg(long, value_name = "FILE", group = "where")]
    hostfile: Option<PathBuf>,

    /// The working directory on every host [default: the path of this one]
    #[arg(long, value_name = "DIR")]
    pub(super) dir: Option<PathBuf>,

    /// Set a variable on every node; without a value, to what it is here (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub(super) env: Vec<OsString>,

    /// Where node 0 listens; node N takes that port plus N [default: the first host, and a random port]
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) root: Option<String>,

    /// Write each node's output to N.out and N.err in this folder, instead of printing it after `[N] `
    #[arg(long, value_name = "DIR")]
    pub(super) output: Option<PathBuf>,

    /// Leave the other nodes running when one fails
    #[arg(long)]
    pub(super) keep_going: bool,

    /// The shell command that is given a host, and a command to run there
    #[arg(long, value_name = "COMMAND", default_value = "ssh -T -o BatchMode=yes -o ServerAliveInterval=5")]
    pub(super) ssh: String,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Options {
    /// Each node's host.
    pub(super) fn hosts(&self) -> Result<Vec<Host>, String> {
        let Some(path) = &self.hostfile else {
            let list = self.hosts.as_deref().unwrap_or_default();
            return hosts::parse_list(list).map_err(|problem| format!("--hosts: {problem}"));
        };
        let text = fs::read_to_string(path).map_err(|error| format!("cannot read '{}': {error}", path.display()))?;
        hosts::parse_file(&text).map_err(|problem| format!("'{}': {problem}", path.display()))
    }
}
