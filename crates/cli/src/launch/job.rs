//! What the nodes of one job share: node 0's address, their secret, and what they run.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs};

use tollfree_job::shell;

use super::Options;
use super::hosts::Host;
use super::script::GREETING;

const SECRET: &str = "TOLLFREE_SECRET";
/// Below the ports that the kernel gives to outgoing connections, with room for the largest job.
const PORTS: std::ops::Range<u16> = 20_000..31_000;

pub struct Job<'a> {
    dir: PathBuf,
    variables: Vec<(String, OsString)>,
    command: &'a [OsString],
}

impl<'a> Job<'a> {
    pub fn new(options: &'a Options, hosts: &[Host]) -> Result<Self, String> {
        if options.command[0].as_bytes().starts_with(b"-") {
            return Err(format!("{:?} is no option of launch's; for a program, put ./ before it", options.command[0]));
        }
        let dir = options.dir.clone().map_or_else(env::current_dir, Ok);
        let dir = dir.map_err(|error| format!("cannot tell the working directory, so give --dir: {error}"))?;
        let secret = match env::var_os(SECRET).filter(|secret| !secret.is_empty()) {
            Some(secret) => secret,
            None => format!("{:032x}", random()?).into(),
        };
        let root = match &options.root {
            Some(root) => checked(root, hosts.len())?,
            None => choose_root(hosts, PORTS.start + (random()? % PORTS.len() as u128) as u16)?,
        };
        // A new id keeps out the survivors of an earlier job, even one with this root and secret.
        let mut variables =
            vec![(SECRET.into(), secret), ("TOLLFREE_JOB".into(), format!("{:032x}", random()?).into())];
        for given in &options.env {
            variables.push(variable(given)?);
        }
        variables.push(("TOLLFREE_ROOT".into(), root.into()));
        variables.push(("TOLLFREE_NODES".into(), hosts.len().to_string().into()));
        Ok(Self { dir, variables, command: &options.command })
    }

    /// What this node's shell is to run.
    pub fn script(&self, id: usize) -> Vec<u8> {
        let own = ("TOLLFREE_NODE".into(), id.to_string().into());
        shell::script(Some(GREETING), &self.dir, &[&self.variables[..], &[own]].concat(), self.command)
    }
}

fn random() -> Result<u128, String> {
    let mut bytes = [0; 16];
    let read = fs::File::open("/dev/urandom").and_then(|mut file| file.read_exact(&mut bytes));
    read.map(|()| u128::from_le_bytes(bytes)).map_err(|error| format!("cannot read /dev/urandom: {error}"))
}

fn variable(given: &OsStr) -> Result<(String, OsString), String> {
    let mut parts = given.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default().to_string_lossy().into_owned();
    if !shell::is_variable(&name) {
        return Err(format!("--env: {name:?} is not the name of a variable"));
    }
    let value = parts.next().map(Into::into).or_else(|| env::var_os(&name));
    value.ok_or_else(|| format!("--env: {name} is not set here; give it a value, as in {name}=1")).map(|it| (name, it))
}

fn checked(root: &str, count: usize) -> Result<String, String> {
    let last = usize::from(u16::MAX) + 1 - count;
    match root.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
        Some((host, Ok(port))) if !host.is_empty() && (1..=last).contains(&port) => Ok(root.into()),
        _ => Err(format!("--root: {root:?} is not HOST:PORT with a port from 1 to {last}")),
    }
}

/// The first host's address as it is seen from here, since a host often takes its own name for a loopback address.
fn choose_root(hosts: &[Host], port: u16) -> Result<String, String> {
    let look_up = |host: &Host| -> Option<IpAddr> {
        (host.name.as_str(), port).to_socket_addrs().ok()?.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6)
    };
    let (first, advice) = (&hosts[0], "give node 0's address with --root HOST:PORT");
    let address = look_up(first).ok_or_else(|| format!("cannot find the address of {}: {advice}", first.name))?;
    let is_elsewhere = |host: &&Host| host.name != first.name && !look_up(host).is_some_and(|it| it.is_loopback());
    match hosts.iter().find(|host| address.is_loopback() && is_elsewhere(host)) {
        Some(other) => Err(format!("{} is {address} here, which {} cannot reach: {advice}", first.name, other.name)),
        None => Ok(SocketAddr::new(address, port).to_string()),
    }
}
