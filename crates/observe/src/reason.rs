//! Why a connection is in the kernel.

use std::fmt;

macro_rules! reasons {
    ($($name:ident = $code:literal: $text:literal,)*) => {
        /// Why a connection is not promoted. The codes are part of the counters' layout: add, never renumber.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $text] $name = $code,)*
        }

        impl Reason {
            pub(crate) fn from_code(code: u8) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Unknown,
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
    Unknown = 1: "a reason that this version does not know",
    NotBusy = 2: "it has not been busy yet",
    NoAnswer = 3: "the peer has not answered: it is not launched, or not busy",
    NotWaited = 4: "neither end has both read and waited for it through libc",
    NotLocal = 5: "its far end is not in this network namespace",
    Excluded = 6: "--only or --except leaves it out",
    Unsupported = 7: "it is not a TCP or Unix stream",
    Feature = 8: "the program uses a socket feature that only the kernel has",
    NoDiagnostics = 9: "the kernel refuses sock_diag, so the peer cannot be checked",
    Credentials = 10: "the process that answered is not the owner of the far end",
    Version = 11: "the peer speaks another protocol version",
    Descriptors = 12: "there is no descriptor to spare",
    Memory = 13: "there is no memory to spare, or --max-memory is reached",
    Bypassed = 14: "bytes crossed it without passing through libc",
    Shared = 15: "more than one process uses it",
    Escaped = 16: "it was handed to stdio, another program or another process",
    Nested = 17: "its epoll set is polled, or shared with another process",
    Sandboxed = 18: "the program installed a seccomp filter",
    IoUring = 19: "the program uses io_uring",
    Closing = 20: "it is shutting down",
    PeerLeft = 21: "the peer went back to the kernel, or is gone",
    Garbled = 22: "the peer broke the protocol, so it was reset",
    Relayed = 23: "it was handed on with unread bytes, and a relay carries it",
}
