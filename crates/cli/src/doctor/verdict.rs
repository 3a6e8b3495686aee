//! What the doctor concludes. It approves only of a gain that it has seen.

use super::causes::Finding;
use crate::text::share;

/// The bytes by each route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub ring: u64,
    pub kernel: u64,
}

impl Traffic {
    pub fn plus(self, other: Self) -> Self {
        Self { ring: self.ring.saturating_add(other.ring), kernel: self.kernel.saturating_add(other.kernel) }
    }
}

/// What was seen of a subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It is a program that is not running.
    File,
    /// It has used no stream socket.
    NoCounters,
    Bytes(Traffic),
    /// Its fibers' calls enter the kernel together.
    Batches,
    /// It is a gateway, which carries so many connections.
    Gateway(u64),
}

pub struct Verdict {
    pub id: &'static str,
    pub why: String,
}

impl Verdict {
    pub fn of(evidence: Evidence, findings: &[Finding]) -> Self {
        let by_ring = |Traffic { ring, kernel }| {
            format!("{} of its bytes take shared memory", share(ring, ring.saturating_add(kernel)))
        };
        let (id, why) = match evidence {
            Evidence::Batches => ("gaining", "its fibers make several system calls with each entry into the kernel".into()),
            Evidence::Gateway(carried @ 1..) => ("gaining", format!("it carries {carried} of this host's connections")),
            Evidence::Bytes(bytes) if bytes.ring > bytes.kernel => ("gaining", by_ring(bytes)),
            Evidence::Bytes(bytes) if bytes.ring > bytes.kernel / 4 => ("partial", format!("only {}", by_ring(bytes))),
            _ if findings.iter().any(|finding| finding.cause.prevents_gain()) => ("no-gain", "something is in the way".into()),
            Evidence::File => (
                "unknown",
                "its file shows nothing in the way, but a gain depends on its peers and its connections. Run 'tollfree survey' \
                 while it works, or launch it and ask again with its pid"
                    .into(),
            ),
            Evidence::Gateway(_) => ("unknown", "its links are up, and carry no connection. Ask about a program under load".into()),
            Evidence::NoCounters => ("unknown", "it is launched, and has used no stream socket yet. Ask again under load".into()),
            Evidence::Bytes(Traffic { ring: 0, kernel: 0 }) => ("unknown", "its connections are idle. Ask again under load".into()),
            Evidence::Bytes(bytes) => (
                "unknown",
                format!("{}, and no connection has been busy for long enough to say why. Ask again under load", by_ring(bytes)),
            ),
        };
        Self { id, why }
    }

    pub fn is_gain(&self) -> bool {
        self.id == "gaining"
    }

    pub fn is_no_gain(&self) -> bool {
        self.id == "no-gain"
    }
}

#[cfg(test)]
mod tests {
    use super::super::causes::Cause;
    use super::*;

    #[test]
    fn only_most_bytes_by_ring_are_a_gain() {
        let bytes = |ring, kernel| Evidence::Bytes(Traffic { ring, kernel });
        for (evidence, alone, with_cause) in [
            (bytes(51, 49), "gaining", "gaining"),
            (bytes(50, 50), "partial", "partial"),
            (bytes(10, 90), "unknown", "no-gain"),
            (bytes(0, 0), "unknown", "no-gain"),
            (Evidence::NoCounters, "unknown", "no-gain"),
            (Evidence::Gateway(1), "gaining", "gaining"),
            (Evidence::Gateway(0), "unknown", "no-gain"),
            (Evidence::File, "unknown", "no-gain"),
        ] {
            assert_eq!(Verdict::of(evidence, &[Cause::Crowded.seen("")]).id, alone);
            assert_eq!(Verdict::of(evidence, &[Cause::Off.seen("")]).id, with_cause);
        }
    }
}
