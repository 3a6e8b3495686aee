//! Why a connection to another host does not take a gateway.

use std::net::SocketAddr;

use procfs::process::Process;
use tollfree_gateway::status::{Peer, Problem};
use tollfree_gateway::{LONGEST_WRITE, QUORUM};
use tollfree_observe::Reason;

use super::causes::{Cause, Finding};
use crate::advice;
use crate::inspect::{self, Ends, Gateway, Sample, Target, diag};
use crate::text::bytes;

/// One of a process's connections, and what has been seen of it.
pub struct Case<'a> {
    pub pid: u32,
    pub ends: &'a Ends,
    pub reason: Reason,
    pub evidence: &'a str,
}

/// The finding for a connection whose reason has to do with a gateway.
pub fn explain(case: &Case<'_>) -> Option<Finding> {
    let Case { pid, ends, reason, evidence } = *case;
    let (near, far) = ends.tcp().filter(|(near, far)| near.ip() != far.ip() && !far.ip().is_loopback())?;
    let gateways = Gateway::serving(&[pid]);
    let (gateway, host) = (gateways.first(), far.ip());
    let peer = gateway.and_then(|gateway| gateway.peer(host));
    let seen = |cause: Cause, what: &str| cause.seen(format!("{evidence}: {what}"));
    let fault = gateway.and_then(|gateway| own_fault(gateway).or_else(|| link_fault(gateway, peer?)));
    let fault = fault.map(|fault| seen(fault.cause, &fault.evidence).with_fix(fault.fix));
    match (reason, gateway) {
        (Reason::NotFound | Reason::NotLocal, _) if inspect::is_on_this_host(far, near) => None,
        (Reason::NotFound | Reason::NotLocal, None) => {
            let what = format!("{host} seems to be another host, and this one has no gateway");
            Some(seen(Cause::NoGateway, &what).with_fix(advice::gateways(near.ip(), host)))
        }
        (Reason::NotFound | Reason::NotLocal, Some(gateway)) => {
            let what = format!("it did not find the {} when it became busy", gateway.title());
            Some(seen(Cause::NoGateway, &what).with_fix("give the program that rendezvous folder, and connect again"))
        }
        (Reason::NoGateway, Some(gateway)) if gateway.status.is_ok() => Some(match peer {
            _ if gateway.namespace().is_some_and(|own| diag::namespace_of(pid).ok() != Some(own)) => {
                seen(Cause::NoGateway, &format!("the {} has another network namespace", gateway.title())).with_fix(
                    "for a peer on another host, give the program the gateway's network namespace, or a gateway and a folder \
                     of its own; for one on this host, launch that too, with the same folder",
                )
            }
            None => {
                let port = gateway.status.as_ref().ok()?.listen.port();
                let fix = format!(
                    "run a gateway on that host, give this one '--peer {}', and connect again",
                    SocketAddr::new(host, port)
                );
                seen(Cause::NoGateway, &format!("the {} has no peer at {host}", gateway.title())).with_fix(fix)
            }
            Some(_) => seen(Cause::NoGateway, &format!("the {} refused it", gateway.title()))
                .with_fix("connect again, from the gateway's network namespace"),
        }),
        (Reason::GatewayDown, None) => Some(seen(Cause::GatewayDown, "this host's gateway is not running")),
        (Reason::GatewayDown, Some(_)) => fault.or_else(|| {
            let what = "the link was down when it last asked";
            Some(seen(Cause::GatewayDown, what).with_fix("wait: it asks again as it is used"))
        }),
        (Reason::NoAnswer, _) if fault.is_some() => fault,
        (Reason::NoAnswer, _) => {
            let what = format!("the program at {far} has not asked its gateway, at {}", peer?.address);
            let fix = format!("on {host}, start the program with 'tollfree run --', and with that gateway's rendezvous folder; if it is older than that gateway, connect again");
            Some(seen(Cause::PeerNotLaunched, &what).with_fix(fix))
        }
        (Reason::NoGain, _) => {
            let what = format!(
                "a gateway gains with {QUORUM} or more busy connections to one host, and writes of up to {}; {} to {host} wait",
                bytes(LONGEST_WRITE),
                peer?.waiting,
            );
            Some(seen(Cause::GatewayNoGain, &what))
        }
        (Reason::GatewayUntrusted, Some(gateway)) => {
            let owner = Process::new(gateway.pid? as i32).ok()?.status().ok()?.euid;
            let what = format!("the {} belongs to user {owner}, who does not own that folder", gateway.title());
            Some(seen(Cause::GatewayUntrusted, &what))
        }
        _ => None,
    }
}

/// What keeps a gateway from carrying anything.
fn own_fault(gateway: &Gateway) -> Option<Finding> {
    let (what, fix) = match &gateway.status {
        Ok(status) if status.is_draining => ("it has been told to stop", "start it again once it has drained"),
        Ok(_) => return None,
        Err(error) => (error.as_str(), "restart the gateway, with the same tollfree as the programs'"),
    };
    Some(Cause::GatewayDown.seen(format!("{}: {what}", gateway.title())).with_fix(fix))
}

fn link_fault(gateway: &Gateway, peer: &Peer) -> Option<Finding> {
    let (problem, far, listen) = (peer.problem?, peer.address, gateway.status.as_ref().ok()?.listen);
    let fix = match problem {
        Problem::Secret => "give both gateways the same TOLLFREE_SECRET".into(),
        Problem::Version | Problem::Garbage => "run the same tollfree as the gateway of both hosts".into(),
        Problem::Disconnected(libc::ECONNREFUSED) => format!("start a gateway on that host, with '--listen {far}'"),
        Problem::Disconnected(0) => format!("start the gateway at {far}, with this host among its peers"),
        Problem::NotCalled => format!(
            "start the gateway at {far}, with this host among its peers, and let it reach port {} here",
            listen.port()
        ),
        Problem::Disconnected(_) | Problem::Silent => {
            format!("see that the gateway at {far} runs, and that the network and its firewalls let this host reach it")
        }
    };
    Some(Cause::GatewayDown.seen(format!("the {} has no link to {far}: {problem}", gateway.title())).with_fix(fix))
}

/// The faults of a gateway itself, and of its links.
pub fn faults(gateway: &Gateway) -> Vec<Finding> {
    own_fault(gateway).into_iter().chain(gateway.peers().iter().filter_map(|peer| link_fault(gateway, peer))).collect()
}

/// The fault for which a promoted connection of one of these processes waits.
pub fn stall(targets: &[Target]) -> Option<Finding> {
    let gateways = Gateway::serving(&Vec::from_iter(targets.iter().map(|target| target.pid)));
    let gateway = gateways.first()?;
    let stall = |sample: &Sample| {
        let promoted = sample.connections().iter().filter(|open| open.reason.is_none());
        let mut ends = promoted.filter_map(|open| sample.ends(open.fd).tcp());
        ends.find_map(|(_, far)| link_fault(gateway, gateway.peer(far.ip())?))
    };
    Sample::take_all(targets).iter().find_map(stall)
}
