//! The servers that are compared. Each gets one CPU and the same page.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, ensure};

use crate::harness::{Process, Program, Setup, wait_until};
use crate::probe::Endpoint;

const NGINX: Program = Program { name: "nginx", package: "nginx" };
pub const PAGE: [u8; 4729] = [b'x'; 4729];
/// The count for `--batch`: a call for each connection.
const BATCH: &str = "400";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    Cluster,
    Thread,
    Pool,
    Async,
    Nginx,
    NginxSendfile,
    FixedCluster,
    TracedCluster,
    LaunchedNginx,
    LaunchedNginxSendfile,
}

pub struct Server {
    pub contender: Contender,
    pub process: Process,
    pub url: String,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cluster => "cluster",
            Self::Thread => "thread",
            Self::Pool => "pool",
            Self::Async => "async",
            Self::Nginx => "nginx",
            Self::NginxSendfile => "nginx, sendfile",
            Self::FixedCluster => "cluster, fixed batch",
            Self::TracedCluster => "cluster, traced",
            Self::LaunchedNginx => "nginx under `run`",
            Self::LaunchedNginxSendfile => "nginx under `run`, sendfile",
        }
    }

    /// Returns once the server has sent the right page.
    pub fn start(self, setup: &Setup) -> Result<Server> {
        let (port, site) = (Endpoint::unused_port()?, setup.scratch.path().join("site"));
        fs::create_dir_all(&site)?;
        fs::write(site.join("page.html"), PAGE)?;
        let serve = |options: &[&str]| {
            let mut command = Command::new(&setup.launcher);
            command.arg("serve").arg(&site).args(["--listen", &format!("127.0.0.1:{port}")]).args(options);
            command
        };
        let mut command = match self {
            Self::Nginx => nginx(setup, None, port, "off")?,
            Self::NginxSendfile => nginx(setup, None, port, "on")?,
            Self::LaunchedNginx => nginx(setup, Some(&[]), port, "off")?,
            Self::LaunchedNginxSendfile => nginx(setup, Some(&[]), port, "on")?,
            Self::TracedCluster => serve(&[]),
            Self::FixedCluster => serve(&["--batch", BATCH]),
            Self::Cluster | Self::Thread | Self::Pool | Self::Async => serve(&["--model", self.name()]),
        };
        let process = Process::start(&mut command, &setup.cpus[..1])?;
        let mut response = Vec::new();
        wait_until(&format!("{} to answer", self.name()), || Ok(fetch(port, &mut response).is_ok()))?;
        ensure!(response.starts_with(b"HTTP/1.1 200 ") && response.ends_with(&PAGE), "the page is wrong");
        Ok(Server { contender: self, process, url: format!("http://127.0.0.1:{port}/page.html") })
    }
}

impl Server {
    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.process.id()))?.count())
    }
}

fn nginx(setup: &Setup, launch: Option<&[&str]>, port: u16, sendfile: &str) -> Result<Command> {
    let settings = include_str!("nginx.conf").replace("PORT", &port.to_string()).replace("SENDFILE", sendfile);
    fs::write(setup.scratch.path().join("nginx.conf"), settings)?;
    let mut command = setup.command(launch, NGINX.find()?);
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(setup.scratch.path());
    Ok(command)
}

fn fetch(port: u16, response: &mut Vec<u8>) -> io::Result<usize> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.write_all(b"GET /page.html HTTP/1.0\r\n\r\n")?;
    socket.read_to_end(response)
}
