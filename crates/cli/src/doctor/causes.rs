//! Everything that can stand in the way of a gain, with its fix.

use std::fmt;

use serde_json::{Value, json};

/// A cause, what was seen of it, and what to do. Both texts are safe to print.
#[derive(Clone)]
pub struct Finding {
    pub cause: Cause,
    pub evidence: String,
    pub fix: String,
}

impl Finding {
    /// Replaces the cause's general fix with one for this case.
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }

    pub fn json(&self) -> Value {
        let Self { cause, evidence, fix } = self;
        json!({"cause": cause.id(), "prevents_gain": cause.prevents_gain(), "evidence": evidence, "fix": fix})
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}: {}\n  fix: {}", self.cause.id(), self.evidence, self.fix)
    }
}

macro_rules! causes {
    ($($name:ident, $id:literal, $prevents:literal: $fix:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Cause {
            $($name,)*
        }

        impl Cause {
            /// The cause's name in the output, which never changes.
            pub fn id(self) -> &'static str {
                match self { $(Self::$name => $id,)* }
            }

            /// Whether it rules a gain out where it applies. The others only lessen it.
            pub fn prevents_gain(self) -> bool {
                match self { $(Self::$name => $prevents,)* }
            }

            fn fix(self) -> &'static str {
                match self { $(Self::$name => $fix,)* }
            }
        }
    };
}

causes! {
    Ptrace, "ptrace-refused", true: "allow ptrace in the seccomp filter, set kernel.yama.ptrace_scope to 0 or 1, start it under no debugger, and change user before 'tollfree run'",
    Foreign, "foreign", true: "use an x86-64 build",
    Setuid, "setuid", true: "run a copy without the privilege, as the user that it needs to be",
    NotLaunched, "not-launched", true: "start it with 'tollfree run --', or give its service the output of 'tollfree env --systemd'",
    IndirectStart, "indirect-start", true: "launch the server itself, and not the command that asks for its start",
    NoSockets, "no-sockets", true: "have its programs talk over TCP or Unix stream sockets: pipes, files and datagrams never gain",
    UnseenCalls, "unseen-calls", true: "set the program to use epoll or poll, and not io_uring or system calls of its own",
    Unpatched, "unpatched", true: "let it write to /proc/self/mem, and use a build that is not packed, with no debugger's breakpoint or other library's hook in its code",
    Off, "off", true: "run 'tollfree ctl PID on', or start it again if TOLLFREE_OFF is set",
    PeerNotLaunched, "peer-not-launched", true: "start the peer with 'tollfree run --' too; if it has another network namespace, give both one rendezvous folder",
    OtherNamespace, "other-namespace", true: "on one host, give both ends the same rendezvous folder: see 'tollfree run --rendezvous'",
    Folder, "rendezvous", true: "make the folder with mode 1777, and mount it for writing wherever it is used",
    NotFound, "peer-not-found", true: "on one host, start the peer with 'tollfree run --' too, and mount the same rendezvous folder at both ends",
    NoGateway, "no-gateway", true: "run 'tollfree gateway' on both hosts, each with the other as a peer, and connect again",
    GatewayDown, "gateway-down", true: "start 'tollfree gateway' again; 'tollfree stat --all' shows its links",
    GatewayUntrusted, "gateway-untrusted", true: "run the gateway as root or as the program's user, or give the rendezvous folder to the gateway's user with chown; then connect again",
    GatewayLost, "gateway-lost", true: "connect again; have a gateway that dies restarted at once, and give both a --timeout that outlasts a restart or a break in the network",
    GatewayNoGain, "gateway-no-gain", true: "none is needed, since the kernel is faster for this load, and the gateways try again as it grows; 'tollfree gateway --always' overrides that",
    Unproven, "peer-unproven", true: "connect without a proxy in between, or start the proxy with 'tollfree run --' too",
    OtherUser, "credentials", true: "let the process that uses each socket run as the user that made it, in a user namespace that maps both users",
    Version, "version", true: "start both ends with the same tollfree",
    NetlinkRefused, "netlink-refused", true: "allow AF_NETLINK; under systemd, use the drop-in from 'tollfree env --systemd UNIT'",
    Sandboxed, "seccomp", true: "install the filter before tollfree starts, as systemd does, and let it allow the library's calls",
    NoProc, "no-proc", true: "mount /proc, which is where the library learns of seccomp filters",
    Excluded, "excluded", true: "change --only or --except",
    KernelOnly, "kernel-only", true: "set the program up not to do that; the connection works all the same",
    Descriptors, "descriptor-cap", true: "raise its limit on open files, so that about 300 numbers stay free",
    Memory, "memory-cap", true: "raise --max-memory: each promoted connection counts at least 32 KiB",
    ShortConnections, "short-connections", true: "keep connections open, and reuse them",
    SlowReader, "slow-reader", true: "make the reader faster: it sets the pace whichever way the bytes go",
    BatchesOfOne, "batches-of-one", true: "give each client more fibers at work, by using fewer clients or more connections",
    IoUringRefused, "io-uring-refused", true: "allow the io_uring calls in the seccomp profile, and set kernel.io_uring_disabled to 0",
    Hog, "hog", false: "move long work into 'blocking', or call 'yield_now' in it; 'tollfree trace' names the fiber",
    DefaultFolder, "default-rendezvous", false: "mend the folder, or connections between network namespaces stay in the kernel",
    Quota, "small-quota", false: "raise the CPU quota to two CPUs or more, so that waits may spin",
    Crowded, "crowded-cpu", false: "give each end a CPU of its own; if there are none to spare, try 'tollfree ctl PID spin=off'",
}

impl Cause {
    pub fn seen(self, evidence: impl Into<String>) -> Finding {
        Finding { cause: self, evidence: evidence.into(), fix: self.fix().into() }
    }
}
