//! Gateways' addresses, as operators type and save them.

use std::collections::HashMap;
use std::net::{SocketAddr, ToSocketAddrs};

use crate::text::printable;

const MOST: usize = 4096;

/// `ADDR:PORT`. Every host must choose alike among a name's addresses, so IPv4 comes first.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let (text, shown) = (text.trim(), printable(text.trim()));
    // The resolver would read `010.0.0.2` as octal, and fill in `10.0.2`. No host's name ends in a number.
    let is_name = |host: &str| {
        host.chars().all(|it| it.is_alphanumeric() || "-_.".contains(it))
            && host.trim_end_matches('.').rsplit('.').next().is_some_and(|last| !is_number(last))
    };
    let is_named = text.rsplit_once(':').is_some_and(|(host, port)| is_name(host) && port.parse::<u16>().is_ok());
    if !is_named && text.parse::<SocketAddr>().is_err() {
        return Err(format!("'{shown}' is not ADDR:PORT, such as 10.0.0.2:7400 or [fd00::2]:7400"));
    }
    let found = text.to_socket_addrs().map_err(|error| format!("cannot find the host of '{shown}': {error}"))?;
    let address =
        found.min_by_key(|address| (address.is_ipv6(), *address)).ok_or(format!("'{shown}' has no address"))?;
    Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

fn is_number(label: &str) -> bool {
    label.bytes().all(|byte| byte.is_ascii_digit()) || label.to_ascii_lowercase().starts_with("0x")
}

/// An address that is to be dialed.
pub fn parse_peer(text: &str) -> Result<SocketAddr, String> {
    let address = parse_address(text)?;
    let is_sound = !address.ip().is_unspecified() && address.port() != 0;
    is_sound.then_some(address).ok_or(format!("{address} names no gateway: give its host's address, and its port"))
}

/// Addresses with line breaks, spaces or commas between them, and comments after `#`.
pub fn parse_file(bytes: &[u8]) -> Result<Vec<SocketAddr>, String> {
    if bytes.contains(&0) {
        return Err("it is not plain text; if it is UTF-16, save it as UTF-8".into());
    }
    // A comment may be in any encoding.
    let (text, mut peers) = (String::from_utf8_lossy(bytes).replace("\r\n", "\n"), Vec::new());
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\r', '\n'])) {
        let words = line.split('#').next().unwrap_or_default().split(|it: char| it == ',' || it.is_whitespace());
        for word in words.filter(|word| !word.is_empty()).take(MOST + 1 - peers.len()) {
            peers.push(parse_peer(word).map_err(|problem| format!("line {number}: {problem}"))?);
        }
    }
    Ok(peers)
}

/// Checks a whole list.
pub fn join(peers: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, String> {
    let mut hosts = HashMap::new();
    for &peer in &peers {
        if let Some(other) = hosts.insert(peer.ip(), peer).filter(|&other| other != peer) {
            return Err(format!("{other} and {peer} are one host, which can have only one gateway"));
        }
    }
    if peers.len() > MOST { Err(format!("a gateway has at most {MOST} peers")) } else { Ok(peers) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_peers_however_it_was_saved() {
        let expected = Ok(["10.0.0.1:7400", "[fd00::2]:7400"].map(|it| it.parse().unwrap()).to_vec());
        for text in [
            &b"10.0.0.1:7400\n[fd00::2]:7400\n"[..],
            b"\xef\xbb\xbf10.0.0.1:7400\r\n[fd00::2]:7400",
            b"# M\xfcnchen\r\t10.0.0.1:7400  # one\r\r[fd00::2]:7400\xc2\xa0",
            b"[::ffff:10.0.0.1]:7400, [fd00::2]:7400,",
        ] {
            assert_eq!(parse_file(text), expected);
        }
    }

    #[test]
    fn a_faulty_list_is_refused_with_its_cause() {
        let problem = |text: &[u8]| parse_file(text).and_then(join).unwrap_err();
        assert!(problem(b"10.0.0.1:7400\n10.0.0.2\n").starts_with("line 2: '10.0.0.2' is not ADDR:PORT"));
        for text in "fd00::2:7400 tcp://10.0.0.1:7400 010.0.0.2:7400 10.0.2:7400 0xa000002:7400 :7400 *:7400".split(' ')
        {
            assert!(problem(text.as_bytes()).contains("is not ADDR:PORT"), "{text}");
        }
        assert!(problem(b"0.0.0.0:7400").contains("names no gateway"));
        assert!(problem(b"\xff\xfe1\x000\x00").contains("UTF-16"));
        assert!(problem(b"10.0.0.1:7400 10.0.0.1:7401").contains("only one gateway"));
        assert!(problem(&b"10.0.0.1:7400\n".repeat(10 * MOST)).contains("at most 4096"));
        assert_eq!(parse_peer("localhost:7400"), parse_peer("127.0.0.1:7400"));
    }
}
