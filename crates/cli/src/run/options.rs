//! The options of `run`, and the variables that they become.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use tollfree_socket::settings;

use super::rendezvous;

/// What follows `tollfree run`.
#[derive(Args)]
#[command(override_usage = "tollfree run [OPTIONS] -- PROGRAM [ARG]...")]
pub struct Options {
    #[command(flatten)]
    pub(super) tuning: Tuning,

    /// Enter every program as a static one is entered, and set no LD_PRELOAD
    #[arg(long)]
    pub(super) no_preload: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

/// The options that `run` and `env` share.
#[derive(Args)]
pub struct Tuning {
    /// Promote only connections to this listener: PORT, IP:PORT, /PATH, ./PATH or @NAME (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = list_entry())]
    only: Vec<OsString>,

    /// Never promote connections to this listener, even if --only names it (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = list_entry())]
    except: Vec<OsString>,

    /// Whether a waiting thread may spin briefly before it sleeps [default: auto]
    #[arg(long, value_name = "auto|off", value_parser = |text: &str| settings::parse_spin(text.as_bytes()))]
    spin: Option<bool>,

    /// Promote a connection after this many reads plus writes [default: 128, or 8 after long connections]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| settings::parse_count(text.as_bytes()))]
    promote_after: Option<u32>,

    /// The most shared memory for each process, such as 512M; units are powers of 1024 [default: 1G]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| settings::parse_size(text.as_bytes()))]
    max_memory: Option<u64>,

    /// The folder in which programs in different network namespaces meet [default: /run/tollfree, if it exists]
    #[arg(long, value_name = "DIR|off", value_hint = ValueHint::DirPath)]
    #[arg(value_parser = OsStringValueParser::new().try_map(rendezvous::parse))]
    rendezvous: Option<OsString>,
}

impl Tuning {
    /// A variable for each option that was given.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let list = |entries: &[OsString]| (!entries.is_empty()).then(|| entries.join(OsStr::new(",")));
        let variables: [(&CStr, Option<OsString>); 6] = [
            (settings::ONLY, list(&self.only)),
            (settings::EXCEPT, list(&self.except)),
            (settings::SPIN, self.spin.map(|spin| if spin { "auto" } else { "off" }.into())),
            (settings::PROMOTE_AFTER, self.promote_after.map(|count| count.to_string().into())),
            (settings::MAX_MEMORY, self.max_memory.map(|bytes| bytes.to_string().into())),
            (settings::RENDEZVOUS, self.rendezvous.clone()),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((OsStr::from_bytes(name.to_bytes()).into(), value?)))
            .collect()
    }
}

/// Reads one address, as an entry of a variable's list.
pub fn list_entry() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|address| match settings::parse_address(address.as_bytes()) {
        Ok(entry) => Ok(OsString::from_vec(entry.collect())),
        Err(problem) if address.as_bytes().contains(&b',') => Err(format!("{problem}; for several, repeat the option")),
        Err(problem) => Err(problem.to_string()),
    })
}
