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

            /// Its name in JSON and in Prometheus's labels, which never changes.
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
    NotBusy = 2, "not-busy": "it has not been busy yet",
    NoAnswer = 3, "no-answer": "the peer has not answered: it is not launched, or not busy",
    NotWaited = 4, "not-waited": "neither end has both read and waited for it through libc",
    NotLocal = 5, "not-local": "its far end is not in this network namespace",
    Excluded = 6, "excluded": "--only or --except leaves it out",
    Unsupported = 7, "unsupported": "it is not a TCP or Unix stream",
    Feature = 8, "feature": "the program uses a socket feature that only the kernel has",
    NoDiagnostics = 9, "no-diagnostics": "the kernel refuses sock_diag, so the peer cannot be checked",
    Credentials = 10, "credentials": "the process that answered is not the owner of the far end",
    Version = 11, "version": "the peer speaks another protocol version",
    Descriptors = 12, "descriptors": "there is no descriptor to spare",
    Memory = 13, "memory": "there is no memory to spare, or --max-memory is reached",
    Bypassed = 14, "bypassed": "bytes crossed it without passing through libc",
    Shared = 15, "shared": "more than one process uses it",
    Escaped = 16, "escaped": "it was handed to another program or process, or became standard error",
    Nested = 17, "nested": "its epoll set is polled, or shared with another process",
    Sandboxed = 18, "sandboxed": "the program installed a seccomp filter",
    IoUring = 19, "io-uring": "the program uses io_uring",
    Closing = 20, "closing": "it is shutting down",
    PeerLeft = 21, "peer-left": "the peer went back to the kernel, or is gone",
    Garbled = 22, "garbled": "the peer broke the protocol, so it was reset",
    Relayed = 23, "relayed": "it was handed on with unread bytes, and a relay carries it",
    Off = 24, "off": "tollfree is switched off in this process",
    PeerOff = 25, "peer-off": "tollfree is switched off in the peer",
}
