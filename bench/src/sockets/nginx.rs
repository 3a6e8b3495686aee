//! nginx under wrk.

use std::time::Duration;

use anyhow::{Context, Result};

use super::run::{End, Run};
use super::wrk;
use crate::harness::{Process, Program, Sample, pause, wait_until};
use crate::probe::Endpoint;

const NGINX: Program = Program { name: "nginx", package: "nginx" };
const PROXY: &str = r#"proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection "";"#;

/// What nginx serves, and how wrk asks for it.
pub struct Site<'a> {
    /// The address that requests are passed on to. Without one, nginx serves a file.
    pub upstream: Option<&'a str>,
    pub connections: u32,
    /// For wrk.
    pub options: &'a [&'a str],
}

pub fn kept_alive(run: &Run, connections: u32) -> Result<Sample> {
    load(run, &Site { upstream: None, connections, options: &[] }, |port| {
        if run.is_launched() {
            // A connection falls due after 64 requests, and about 2,000 are promoted in a second.
            wait_until("promotions to fall due", || {
                pause(Duration::from_millis(50))?;
                Ok(served(port)? > f64::from(80 * connections))
            })?;
            pause(Duration::from_micros(600) * connections)?;
        }
        Ok(())
    })
}

pub fn short_lived(run: &Run) -> Result<Sample> {
    load(run, &Site { upstream: None, connections: 16, options: &["--header", "Connection: close"] }, |_| Ok(()))
}

pub fn load(run: &Run, site: &Site, warm_up: impl Fn(u16) -> Result<()>) -> Result<Sample> {
    let Site { upstream, connections, options } = *site;
    let port = Endpoint::unused_port()?;
    let _server = start(run, port, upstream)?;
    wrk::load(run, port, connections, options, || served(port), || warm_up(port))
}

fn start(run: &Run, port: u16, upstream: Option<&str>) -> Result<Process> {
    let folder = run.setup.scratch.path();
    std::fs::write(folder.join("page.html"), [b'x'; 612])?;
    let (pool, page) = match upstream {
        Some(address) => {
            (format!("upstream pool {{ server {address}; keepalive 64; keepalive_requests 1000000000; }}"), PROXY)
        }
        None => (String::new(), "root .;"),
    };
    let settings =
        include_str!("nginx.conf").replace("ADDRESS", &format!("{}:{port}", run.addresses().0)).replace("PAGE", page);
    std::fs::write(folder.join("nginx.conf"), settings.replace("UPSTREAM", &pool))?;
    let mut command = run.command(End::Server, &NGINX)?;
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
    run.start(End::Server, &mut command)?.ready("start worker process ")
}

/// How many requests nginx has served.
fn served(port: u16) -> Result<f64> {
    let status = wrk::status(port)?;
    requests(&status).with_context(|| format!("no count in nginx's status:\n{status}"))
}

fn requests(status: &str) -> Option<f64> {
    status.split_once("accepts handled requests")?.1.split_whitespace().nth(2)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_request_counter() {
        assert_eq!(
            requests("Active connections: 1 \nserver accepts handled requests\n 7 7 912 \nReading: 0"),
            Some(912.0)
        );
    }
}
