//! A TCP proxy between the echo load and an echo server. The proxy has one CPU, and those two share another.

use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use anyhow::Result;

use super::arena::Arena;
use super::echo;
use crate::harness::verdict::Verdict;
use crate::harness::{Process, Program, Setup, wait_until};
use crate::probe::Endpoint;

const PROXIES: [&str; 3] = ["tokio", "tollfree", "haproxy"];
const HAPROXY: Program = Program { name: "haproxy", package: "haproxy" };
const SETTINGS: &str = "global
    nbthread 1
    maxconn 450
listen proxy
    mode tcp
    option tcpka
    timeout connect 10s
    timeout client 1h
    timeout server 1h
    bind 127.0.0.1:LISTEN
    server upstream 127.0.0.1:UPSTREAM
";

pub fn compare(arena: &Arena) -> Result<Vec<Verdict>> {
    let setup = Setup::new(&arena.options)?;
    let settings = setup.scratch.path().join("haproxy.cfg");
    let series = arena.alternate(PROXIES, |who| {
        let upstream = Endpoint::unused_port()?;
        // An upstream without tollfree, so that every connection stays in the kernel.
        let mut command = Arena::command("echo", "monoio", arena.time, &[upstream.into()]);
        let _upstream = Process::start(&mut command, &arena.cpus[1..])?.ready("listening")?;
        let port = Endpoint::unused_port()?;
        let mut command = Arena::command("proxy", who, arena.time, &[port.into(), upstream.into()]);
        if who == "haproxy" {
            std::fs::write(
                &settings,
                SETTINGS.replace("LISTEN", &port.to_string()).replace("UPSTREAM", &upstream.to_string()),
            )?;
            command = Command::new(HAPROXY.find()?);
            command.args(["-db", "-f"]).arg(&settings);
        }
        let proxy = Process::start(&mut command, &arena.cpus[..1])?;
        wait_until(&format!("{who} to listen"), || Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()))?;
        echo::load(arena, &proxy, port.into())
    })?;
    Ok(echo::report("proxy", &PROXIES, &series))
}
