//! What an operator has to type or set for one process, which depends on what started it and on what it is.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use tollfree_socket::settings::Rendezvous;

use crate::inspect::{Service, processes};
use crate::text::{printable, quote};

/// How to start a running process again under tollfree. It `needs_folder` if its peer has another network namespace.
pub fn launch(pid: u32, needs_folder: bool) -> String {
    let folder = Rendezvous::USUAL;
    let step = match Service::of(pid) {
        Some(Service::Container { engine, .. }) => {
            let command = env::current_exe().map_or("tollfree".into(), |path| word(path.as_os_str().as_bytes()));
            let mount = if needs_folder { format!("--volume {folder}:{folder} ") } else { String::new() };
            match engine {
                Some("podman") => format!("create its container with: {mount}--init --init-path {command}"),
                _ => format!(
                    "create its container with: {mount}--volume {command}:/tollfree:ro, and '/tollfree run --' before its command"
                ),
            }
        }
        Some(Service::Unit { name, of_user }) => postgresql_cluster(&name).unwrap_or_else(|| drop_in(&name, of_user)),
        None => format!("tollfree run -- {}", command_line(processes::master(pid))),
    };
    let lacks_folder = needs_folder && !fs::exists(folder).unwrap_or(false);
    if lacks_folder { format!("tollfree install --rendezvous; {step}") } else { step }
}

/// How to start the gateways of this host and of another.
pub fn gateways(near: IpAddr, far: IpAddr) -> String {
    let [near, far] = [near, far].map(|host| word(SocketAddr::new(host, 7400).to_string().as_bytes()));
    format!(
        "on both hosts, launch the programs and set the same TOLLFREE_SECRET; run 'tollfree install --rendezvous', and then \
         here: tollfree gateway --listen {near} --peer {far}; and there: tollfree gateway --listen {far} --peer {near}"
    )
}

fn drop_in(unit: &str, of_user: bool) -> String {
    let (root, user) = if of_user { ("~/.config/systemd/user", " --user") } else { ("/etc/systemd/system", "") };
    let (folder, unit) = (word(format!("{unit}.d").as_bytes()), word(unit.as_bytes()));
    let subject = if of_user { String::new() } else { format!(" {unit}") };
    format!(
        "mkdir -p {root}/{folder} && tollfree env --systemd{subject} >{root}/{folder}/tollfree.conf && \
         systemctl{user} daemon-reload && systemctl{user} restart {unit}"
    )
}

/// Debian's `pg_ctlcluster` empties the environment, and reads a file of the cluster's instead.
pub fn postgresql_cluster(unit: &str) -> Option<String> {
    let (version, cluster) = unit.strip_prefix("postgresql@")?.strip_suffix(".service")?.split_once('-')?;
    let file = word(format!("/etc/postgresql/{version}/{cluster}/environment").as_bytes());
    let unit = word(unit.as_bytes());
    Some(format!("echo \"LD_PRELOAD = '$(tollfree run -- printenv LD_PRELOAD)'\" >>{file} && systemctl restart {unit}"))
}

/// A process's command, or only its program if it has written a title over its arguments.
fn command_line(pid: u32) -> String {
    const LONGEST: usize = 400;
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words: Vec<_> = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0).collect();
    let is_title = words[0].is_empty() || words[0].contains(&b' ') || words.last().is_some_and(|last| last.is_empty());
    let is_plain = str::from_utf8(&line).is_ok_and(|line| !line.contains(|it: char| it != '\0' && it.is_control()));
    if !is_title && is_plain && line.len() <= LONGEST {
        return words.into_iter().map(word).collect::<Vec<_>>().join(" ");
    }
    // Redis is one file under several names, and keeps the name that it was started by at the front of its title.
    let name = processes::name(pid).unwrap_or_default();
    let first = words[0].split(|&byte| byte == b' ').next().filter(|first| first.ends_with(name.as_bytes()));
    let program = processes::program(pid).map_or(name.clone().into(), |path| path.into_os_string());
    format!("{} ...", word(first.unwrap_or(program.as_bytes())))
}

/// One word for a shell, which a terminal shows as text.
fn word(bytes: &[u8]) -> String {
    if !bytes.is_empty() && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte)) {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let spelled = |letter: char| if letter == '\\' { "\\".into() } else { printable(letter.encode_utf8(&mut [0; 4])) };
    let text: String = String::from_utf8_lossy(bytes).chars().map(spelled).collect();
    String::from_utf8_lossy(&quote(OsStr::new(&text))).into_owned()
}

/// How to make connections last, for the programs with these names.
pub fn keep_alive<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SETTINGS: [(&str, &str); 8] = [
        (
            "nginx",
            "give nginx's upstream 'keepalive 32', with 'proxy_http_version 1.1' and an empty Connection header, or with 'fastcgi_keep_conn on'",
        ),
        (
            "haproxy",
            "give HAProxy's backend 'http-reuse always', and no 'option httpclose' or 'option http-server-close'",
        ),
        (
            "gunicorn",
            "start gunicorn with '--worker-class gthread --keep-alive 75', since its sync workers close every connection",
        ),
        (
            "php-fpm",
            "give nginx 'fastcgi_keep_conn on' and an upstream with 'keepalive', and let PHP use persistent connections",
        ),
        ("node", "give Node's requests an http.Agent with 'keepAlive: true'"),
        ("java", "let Java use a connection pool, or one HttpClient for all requests"),
        ("postgres", "use a pool of connections to PostgreSQL, such as PgBouncer"),
        ("mariadbd", "use a pool of connections to MariaDB"),
    ];
    let names = Vec::from_iter(names);
    let known = SETTINGS.iter().filter(|(program, _)| names.iter().any(|name| name.starts_with(program)));
    ["keep connections open, and reuse them"]
        .into_iter()
        .chain(known.map(|&(_, step)| step))
        .collect::<Vec<_>>()
        .join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_from_another_process_cannot_act_on_the_shell_or_the_terminal() {
        assert_eq!(word(b"--port=1"), "--port=1");
        assert_eq!(word(b"a; $(b) 'c'"), r"'a; $(b) '\''c'\'''");
        assert_eq!(word(br"a\x2db.service"), r"'a'\\'x2db.service'");
        assert!(!word(b"\x1b[2J\n").contains(char::is_control));
    }

    #[test]
    fn a_cluster_of_postgresql_gets_its_own_file() {
        assert!(
            postgresql_cluster("postgresql@15-main.service").unwrap().contains(">>/etc/postgresql/15/main/environment")
        );
        assert_eq!(postgresql_cluster("postgresql.service"), None);
    }
}
