//! Each cause is produced for real, the doctor names it and its fix, and the fix is followed until the doctor sees the gain.

use crate::advice::{await_gain, fix};
use crate::host::{Guest, Host, LAUNCH, PYTHON};
use crate::scene::source;
use crate::support::TOLLFREE;

/// Runs a line of a shell, in which `$TALK` is `talker.py`, and `$PING` its client for the server of [`with_server`].
fn start(host: &Host, line: &str) -> Guest {
    let talk = format!("{PYTHON} {}", source("talker.py").display());
    let words = format!(r#"export PATH="${{0%/*}}:/run:$PATH" TALK='{talk}' PING='{talk} ping 127.0.0.1 7000'"#);
    host.start(&["sh", "-c", &format!("{words}; exec {line}"), TOLLFREE])
}

/// A host with a launched server, and with these of the C programs in `/run`.
fn with_server(programs: &[&str]) -> Option<(Host, Guest)> {
    let host = Host::with(&["cc"])?;
    programs.iter().for_each(|name| build(&host, name, name, ""));
    let server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    Some((host, server))
}

fn build(host: &Host, name: &str, output: &str, options: &str) {
    host.shell(&format!("cc {options} -o /run/{output} {}", source(&format!("{name}.c")).display()));
}

/// `line` has a `{}` for what is wrong, and then for what the fix with these `words` puts in its place.
#[track_caller]
fn follow(host: &Host, cause: &str, words: &str, line: &str, [wrong, right]: [&str; 2]) {
    let ill = start(host, &line.replace("{}", wrong));
    let advice = fix(host, &ill, cause);
    assert!(advice.contains(words), "{advice}");
    drop(ill);
    await_gain(host, &start(host, &line.replace("{}", right)));
}

#[test]
fn settings_and_limits() {
    let Some((host, _server)) = with_server(&[]) else { return };
    follow(&host, "excluded", "--except", "tollfree run --except {} -- $PING", ["7000", "7001"]);
    follow(&host, "memory-cap", "32 KiB", "tollfree run --max-memory {} -- $PING", ["20K", "32K"]);
    follow(&host, "off", "without that variable", "tollfree -- env {} $PING", ["TOLLFREE_OFF=1", ""]);
    follow(&host, "off", "correct that variable", "tollfree -- env TOLLFREE_SPIN={} $PING", ["of", "off"]);
    // The standard three and the connection, then the counters or not.
    for limit in ["5", "6"] {
        let line = "tollfree -- $PING 'import encodings.idna; limit_files({})'";
        follow(&host, "descriptor-cap", "300 numbers", line, [limit, "304"]);
    }
}

#[test]
fn sandboxes() {
    let Some((host, server)) = with_server(&["refuse", "protect"]) else { return };
    let refused = start(&host, "refuse netlink tollfree -- $PING");
    assert!(fix(&host, &server, "netlink-refused").contains("allow AF_NETLINK"));
    drop(refused);
    follow(&host, "netlink-refused", "allow AF_NETLINK", "refuse {} tollfree -- $PING", ["netlink", "io_uring"]);
    let orders = ["tollfree -- refuse io_uring", "refuse io_uring tollfree --"];
    follow(&host, "seccomp", "before tollfree starts", "{} $PING", orders);
    follow(&host, "unpatched", "/proc/self/mem", "protect mprotect {} -- tollfree -- $PING", ["mem", ""]);
    let line = "tollfree -- unshare -m sh -c 'mount -t {} none /proc; exec $PING'";
    follow(&host, "no-proc", "mount /proc", line, ["tmpfs", "proc"]);
    let line = "tollfree -- $PING 'import encodings.idna; {}; connect = lambda _: sock'";
    let orders = ["sock = connect((ip, port)); os.setuid(1)", "os.setuid(1); sock = connect((ip, port))"];
    follow(&host, "credentials", "as the user that made it", line, orders);
}

#[test]
fn programs() {
    let Some((host, server)) = with_server(&["refuse", "unseen"]) else { return };
    let unseen = start(&host, "tollfree -- unseen 7000");
    fix(&host, &server, "unseen-calls");
    drop(unseen);
    follow(&host, "unseen-calls", "system calls of its own", "tollfree -- unseen {} 7000", ["", "plain"]);
    // No setting makes such a program gain. The fix only keeps it from ever being promoted.
    assert!(fix(&host, &start(&host, "tollfree -- unseen mixed 7000"), "kernel-only").contains("with --except"));
    fix(&host, &start(&host, "tollfree run --except 7000 -- unseen mixed 7000"), "excluded");
    build(&host, "unseen", "static", "-static");
    follow(&host, "ptrace-refused", "allow ptrace", "refuse {} tollfree -- static plain 7000", ["ptrace", "io_uring"]);
    host.shell("install -o 1 -m 4755 /run/unseen /run/setuid; cp /run/setuid /run/copy");
    follow(&host, "setuid", "a copy without the privilege", "tollfree -- {} plain 7000", ["setuid", "copy"]);
    let lines = ["sh -c 'while echo; do :; done | cat >/dev/null'", "sh -c 'unseen plain 7000 | cat'"];
    follow(&host, "no-sockets", "TCP or Unix stream sockets", "tollfree -- {}", lines);

    // The header now says that it is for AArch64. Every other program here is the build that the fix asks for.
    host.shell(r"printf '\267' | dd of=/run/static bs=1 seek=18 conv=notrunc");
    let (status, report, _) = host.attempt(&["doctor", "/run/static"]);
    assert!(status == 1 && report.contains("foreign: ") && report.contains("use an x86-64 build"), "{report}");
}

#[test]
fn what_only_the_kernel_can_do() {
    let Some((host, _server)) = with_server(&[]) else { return };
    let line = "tollfree -- $PING 'import select; sock = connect((ip, port)); connect = lambda _: sock' '{}'";
    let watch = "inner = select.epoll(); inner.register(sock)";
    for (words, wrong, right) in [
        ("SO_RCVLOWAT", "sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2)", ""),
        ("out of other sets", &format!("{watch}; outer = select.epoll(); outer.register(inner)"), watch),
        ("launch the program that gets the socket", "lend(sock, {})", "lend(sock, os.environ)"),
    ] {
        follow(&host, "kernel-only", words, line, [wrong, right]);
    }
    follow(&host, "unseen-calls", "not io_uring", line, ["submit_to_io_uring()", watch]);
    let in_a_child =
        "start = lambda work, it, start=start: os.fork() or work(it) if work is drain else start(work, it)";
    follow(&host, "kernel-only", "let one process", "tollfree -- $TALK halves 127.0.0.1 7000 '{}'", [in_a_child, ""]);
}

#[test]
fn a_slow_reader() {
    let Some(host) = Host::with(&[]) else { return };
    let flood = |address, pause| {
        [
            host.talker(LAUNCH, "server", address, &format!("READER_PAUSE = {pause}")),
            host.talker(LAUNCH, "flood", address, ""),
        ]
    };
    assert!(fix(&host, &flood("127.0.0.1:7000", 0.05)[1], "slow-reader").contains("make the reader faster"));
    await_gain(&host, &flood("127.0.0.1:7001", 0.0)[1]);
}

#[test]
fn between_network_namespaces() {
    let Some(host) = Host::with(&[]) else { return };
    host.shell(
        "ip netns add box; ip link add wire type veth peer name wire netns box
        ip address add 192.0.2.1/24 dev wire; ip link set wire up
        ip -n box address add 192.0.2.2/24 dev wire; ip -n box link set wire up
        mkdir -m 1777 /run/one /run/other; mkdir -m 777 /run/unsafe",
    );
    let _server = host.talker(&[TOLLFREE, "run", "--rendezvous", "/run/one", "--"], "server", "192.0.2.1:7000", "");
    let line = "nsenter --net=/run/netns/box tollfree -- env TOLLFREE_RENDEZVOUS={} $TALK ping 192.0.2.1 7000";
    follow(&host, "other-namespace", "the same rendezvous folder", line, ["off", "/run/one"]);
    follow(&host, "peer-not-found", "the same rendezvous folder", line, ["/run/other", "/run/one"]);
    follow(&host, "rendezvous", "mode 1777", line, ["/run/unsafe", "/run/one"]);
}
