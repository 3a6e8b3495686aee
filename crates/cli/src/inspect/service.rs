//! The container or systemd unit that a process belongs to, by the path of its control group.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// How long a container engine may take to list its containers.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(2);

/// What started a process, and would start it again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Service {
    /// A `.service` unit, of the system's manager or of a user's.
    Unit { name: String, of_user: bool },
    /// A container, with the command that knows its name, if there is one.
    Container { id: String, engine: Option<&'static str> },
}

impl Service {
    pub fn of(pid: u32) -> Option<Self> {
        let groups = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup")).ok()?).into_owned();
        let paths = || groups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        paths().find_map(container).or_else(|| paths().rev().find_map(unit))
    }
}

fn container(path: &str) -> Option<Service> {
    let mut parts = path.split('/').filter(|part| !part.contains("conmon"));
    let id = parts.find_map(|part| {
        let id = part.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    })?;
    let engines = [("libpod", "podman"), ("docker", "docker")];
    let engine = engines.into_iter().find(|(sign, _)| path.contains(sign)).map(|(_, engine)| engine);
    Some(Service::Container { id: id.into(), engine })
}

/// A login session or a terminal is a scope, which nothing would start again.
fn unit(path: &str) -> Option<Service> {
    let name = path.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"))?;
    let is_service = name.ends_with(".service") && !name.starts_with("user@");
    is_service.then(|| Service::Unit { name: name.into(), of_user: path.contains("/user@") })
}

/// The names of services. An engine is asked once, and only when one of its containers has been seen.
#[derive(Default)]
pub struct Names(HashMap<&'static str, HashMap<String, String>>);

impl Names {
    /// A unit's name, or a container's, or else the start of its id.
    pub fn of(&mut self, service: &Service) -> String {
        match service {
            Service::Unit { name, .. } => name.clone(),
            Service::Container { id, engine } => {
                let listed = engine.and_then(|it| self.0.entry(it).or_insert_with(|| containers(it)).get(id).cloned());
                listed.unwrap_or_else(|| id[..12].into())
            }
        }
    }
}

/// An engine's running containers, by id.
fn containers(engine: &str) -> HashMap<String, String> {
    let mut command = Command::new(engine);
    command.args(["ps", "--no-trunc", "--format", "{{.ID}} {{.Names}}"]).stdin(Stdio::null()).stderr(Stdio::null());
    let Ok(mut child) = command.stdout(Stdio::piped()).spawn() else { return HashMap::new() };
    let ((sender, receiver), output) = (mpsc::channel(), child.stdout.take());
    thread::spawn(move || {
        let mut listing = String::new();
        output.map(|mut output| output.read_to_string(&mut listing).map(|_| sender.send(listing)))
    });
    let listing = receiver.recv_timeout(ENGINE_TIMEOUT).unwrap_or_default();
    let _ = child.kill().and_then(|()| child.wait());
    listing.lines().filter_map(|line| line.split_once(' ')).map(|(id, name)| (id.into(), name.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engine_has_its_own_path() {
        let id = "0123456789abcdef".repeat(4);
        for (path, engine) in [
            ("/machine.slice/libpod-ID.scope/container", Some("podman")),
            ("/libpod_parent/libpod-ID", Some("podman")),
            ("/system.slice/docker-ID.scope", Some("docker")),
            ("/docker/ID", Some("docker")),
            ("/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-ID.scope", None),
            ("/kubepods/burstable/pod1-2/ID", None),
        ] {
            assert_eq!(container(&path.replace("ID", &id)), Some(Service::Container { id: id.clone(), engine }));
        }
        assert_eq!(container(&format!("/machine.slice/libpod-conmon-{id}.scope")), None);
    }

    #[test]
    fn a_unit_is_the_innermost_service_and_never_a_session() {
        let named = |name: &str, of_user| Some(Service::Unit { name: name.into(), of_user });
        assert_eq!(unit("/system.slice/system-a.slice/a@1.service/workers"), named("a@1.service", false));
        assert_eq!(unit("/user.slice/user@1000.service/app.slice/b.service"), named("b.service", true));
        assert_eq!(unit("/user.slice/user@1000.service/app.slice/terminal.scope"), None);
        assert_eq!(unit("/user.slice/user-1000.slice/session-2.scope"), None);
    }
}
