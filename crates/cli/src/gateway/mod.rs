//! `tollfree gateway`: the options, the signals and the log. The gateway itself is `tollfree-gateway`.

mod peers;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::{env, fs, thread};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::pipe;
use tollfree_gateway::{Config, Control, Notice};
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_socket::settings::{self, Rendezvous};
use tollfree_sys::clock::{Nanos, SECOND};

use crate::run::rendezvous;
use crate::text::{parse_period, printable};
use crate::{descriptors, failure};

const SHORTEST_SECRET: usize = 16;

/// What follows `tollfree gateway`.
#[derive(Args, Clone)]
pub struct Options {
    /// Where other hosts' gateways reach this one
    #[arg(long, value_name = "ADDR:PORT", value_parser = peers::parse_address)]
    listen: SocketAddr,

    /// Another host's gateway, at the address that programs use for that host; repeat it for each
    #[arg(long, value_name = "ADDR:PORT", value_parser = peers::parse_peer, required_unless_present = "peers")]
    #[arg(value_delimiter = ',')]
    peer: Vec<SocketAddr>,

    /// A file with such an address on each line, and comments after #; it may list this host too
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    peers: Option<PathBuf>,

    /// The folder in which programs find it [default: TOLLFREE_RENDEZVOUS, or /run/tollfree]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    #[arg(value_parser = OsStringValueParser::new().try_map(rendezvous::parse))]
    rendezvous: Option<OsString>,

    /// Reset the connections of a gateway or a link that has been gone for this long, from 1 to 3600
    #[arg(long, value_name = "SECONDS", default_value = "10", allow_negative_numbers = true, value_parser = timeout)]
    timeout: Nanos,

    /// Carry every busy connection, even where that is slower than the kernel
    #[arg(long)]
    always: bool,

    /// Leave connections beyond this many in the kernel; each takes up to 516 KiB, and usually 20
    #[arg(long, value_name = "N", default_value_t = 16_384, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=32_768))]
    max_connections: u32,
}

fn timeout(text: &str) -> Result<Nanos, String> {
    let time = parse_period(text).ok().map(|time| time.as_nanos() as Nanos);
    time.filter(|&time| time >= SECOND).ok_or("write a number of seconds from 1 to 3600".into())
}

impl Options {
    fn peers(&self) -> Result<Vec<SocketAddr>, String> {
        let read = |path: &PathBuf| {
            let listed = fs::read(path).map_err(|error| error.to_string()).and_then(|text| peers::parse_file(&text));
            listed.map_err(|problem| format!("cannot use '{}': {problem}", printable(&path.to_string_lossy())))
        };
        let peers = [self.peer.clone(), self.peers.as_ref().map(read).transpose()?.unwrap_or_default()].concat();
        if peers.is_empty() {
            failure::warn("the file lists no peer, so nothing is carried; add some, and send SIGHUP");
        }
        peers::join(peers)
    }

    fn folder(&self) -> Result<Folder, String> {
        let variable = env::var_os(settings::RENDEZVOUS.to_string_lossy().as_ref()).filter(|value| !value.is_empty());
        let path = self.rendezvous.clone().or(variable).unwrap_or(Rendezvous::USUAL.into());
        let choice = Rendezvous::parse(path.as_bytes()).map_err(|problem| format!("TOLLFREE_RENDEZVOUS: {problem}"))?;
        rendezvous::open(choice)?
            .ok_or("programs find the gateway in a rendezvous folder, so that cannot be off".into())
    }
}

/// The signals, each as a socket that it makes readable.
struct Operator {
    stop: UnixStream,
    reload: UnixStream,
    lists: Receiver<Vec<SocketAddr>>,
}

impl Operator {
    /// A thread reads each new list of peers, since looking a name up can take longer than a link bears.
    fn new(options: Options) -> io::Result<Self> {
        let ((stop, stopper), (reload, mut reloader)) = (UnixStream::pair()?, UnixStream::pair()?);
        [SIGTERM, SIGINT].into_iter().try_for_each(|signal| pipe::register(signal, stopper.try_clone()?).map(drop))?;
        let (mut hang_ups, (sender, lists)) = (Signals::new([SIGHUP])?, mpsc::channel());
        thread::Builder::new().spawn(move || {
            for _ in hang_ups.forever() {
                match options.peers() {
                    Ok(peers) => _ = sender.send(peers).map(|()| reloader.write(&[0])),
                    Err(problem) => failure::warn(format_args!("the peers stay as they were: {problem}")),
                }
            }
        })?;
        Ok(Self { stop, reload, lists })
    }
}

impl Control for Operator {
    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.stop.as_fd(), self.reload.as_fd()]
    }

    fn reload(&mut self) -> Option<Vec<SocketAddr>> {
        let _ = self.reload.read(&mut [0; 64]);
        self.lists.try_iter().last()
    }

    fn notify(&mut self, notice: Notice<'_>) {
        let _ = writeln!(io::stdout(), "{notice}");
    }
}

/// Returns once a signal has stopped the gateway.
pub fn serve(options: &Options) -> Result<(), String> {
    // The crates below may have been built for a command that can load libraries.
    if cfg!(target_feature = "crt-static") {
        return Err("a static command cannot load libfabric, which the gateway needs: install the .deb".into());
    }
    let secret = env::var_os("TOLLFREE_SECRET").unwrap_or_default();
    // A secret that came from a file may end in a line break.
    let secret = secret.as_bytes().trim_ascii();
    if secret.len() < SHORTEST_SECRET {
        return Err(format!(
            "gateways prove a secret to each other: set TOLLFREE_SECRET to the same {SHORTEST_SECRET} or more characters on \
             every host, such as those of `openssl rand -hex 16`"
        ));
    }
    let &Options { listen, timeout, always, max_connections, .. } = options;
    let (peers, folder, max_connections) = (options.peers()?, options.folder()?, max_connections as usize);
    descriptors::raise_limit();
    let run = || {
        let mut operator = Operator::new(options.clone())?;
        tollfree_gateway::serve(
            Config { listen, peers, folder, timeout, always, max_connections },
            secret,
            &mut operator,
        )
    };
    run().map_err(|error| error.to_string())
}
