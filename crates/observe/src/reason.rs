//! Why a connection is in the kernel.

use core::fmt;

macro_rules! reasons {
    ($($name:ident = $code:literal, $id:literal: $text:literal,)*) => {
        /// Why a connection is not promoted. The codes are part of the counters' layout: add, never renumber.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $text] $name = $code,)*
        }

        impl Reason {
            /// The reason with this code. Zero stands for none.
            pub fn from_code(code: u8) -> Option<Self> {
                match code {
                    0 => None,
                    $($code => Some(Self::$name),)*
                    _ => Some(Self::Unknown),
                }
            }

            /// The reason's name in JSON and in Prometheus's labels, which never changes.
            pub fn id(self) -> &'static str {
                match self {
                    $(Self::$name => $id,)*
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(match self {
                    $(Self::$name => $text,)*
                })
            }
        }
    };
}

reasons! {
    Unknown = 1, "unknown": "a reason that this version does not know",
    NotBusy = 2, "not-busy": "too few reads and writes so far",
    NoAnswer = 3, "no-answer": "the peer has not answered: it is not launched, or not busy",
    NotWaited = 4, "not-waited": "the program has not waited for it in libc's read, poll, select or epoll; make it wait there, and not in a raw system call",
    NotLocal = 5, "not-local": "its far end is not in this network namespace, and there is no rendezvous folder; see --rendezvous",
    Excluded = 6, "excluded": "--only or --except leaves it out",
    Unsupported = 7, "unsupported": "it is not a TCP or Unix stream",
    Feature = 8, "feature": "the program uses a socket feature that only the kernel has",
    NoDiagnostics = 9, "no-diagnostics": "the kernel refuses sock_diag, so the peer cannot be checked; allow AF_NETLINK",
    Credentials = 10, "credentials": "the process that answered is not the owner of the far end",
    Version = 11, "version": "the peer has an incompatible tollfree; start both ends with the same version",
    Descriptors = 12, "descriptors": "the process has no descriptor to spare; raise its limit on open files",
    Memory = 13, "memory": "--max-memory is reached, or the process cannot map more memory",
    Bypassed = 14, "bypassed": "the program moved bytes on it by a raw system call, which tollfree cannot see",
    Shared = 15, "shared": "more than one process uses it",
    Escaped = 16, "escaped": "it was handed over to another program or process, or became standard error",
    Nested = 17, "nested": "its epoll set is inside another wait, or shared with another process",
    Sandboxed = 18, "sandboxed": "the program installed a seccomp filter",
    IoUring = 19, "io-uring": "the program uses io_uring",
    Closing = 20, "closing": "it is shutting down",
    PeerLeft = 21, "peer-left": "the peer demoted it or is gone; 'tollfree stat' on the peer says why",
    Garbled = 22, "garbled": "the peer broke the protocol, so it was reset",
    Relayed = 23, "relayed": "it was handed over with unread bytes, and a relay carries it",
    Off = 24, "off": "tollfree is switched off in this process",
    PeerOff = 25, "peer-off": "tollfree is switched off in the peer",
    FolderMissing = 26, "folder-missing": "the rendezvous folder that was named does not exist, or is not a folder",
    FolderReadOnly = 27, "folder-read-only": "the rendezvous folder is read-only for this process",
    FolderUnsafe = 28, "folder-unsafe": "the rendezvous folder is unsafe: everyone may write to it, and it lacks the sticky bit",
    NotFound = 29, "not-found": "its far end has not come to the rendezvous folder: it is on another host, is not launched, or has another folder",
    Unproven = 30, "unproven": "the process that answered has not proved that it holds the far end; a proxy or a slow link may be in between",
    Unpatched = 32, "unpatched": "the program has code whose system calls tollfree cannot see",
    NoGateway = 33, "no-gateway": "this host's gateway has no peer at the far end's address, or the socket is in another network namespace",
    GatewayDown = 34, "gateway-down": "the gateway of this host or of the far one is not running, or the two have no link",
    NoGain = 35, "no-gain": "the gateway would not gain: too few connections to that host are busy, or its writes are long",
    GatewayUntrusted = 36, "gateway-untrusted": "the gateway belongs neither to root, to this user nor to the rendezvous folder's owner",
    GatewayLost = 37, "gateway-lost": "its gateways were out of reach for too long, so it was reset",
}
