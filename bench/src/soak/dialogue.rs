//! Requests whose answers are known to the byte, in each server's protocol.

use std::io::{self, BufRead, Read, Write};
use std::ops::Range;

use super::server::Service;

/// The files that a web server is given are prefixes of the text. `serve` keeps the first in memory, and opens the second.
pub const FILES: [(&str, usize); 2] = [("small", 96 << 10), ("large", 2 << 20)];

/// The letters that every payload is cut from, at a random place.
pub fn text(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..FILES[1].1).map(|_| random.u8(b'a'..=b'z')).collect()
}

#[derive(Debug)]
pub enum Failure {
    /// A byte that the server cannot have sent.
    Wrong(String),
    /// The connection ended. All that came before was right.
    Broken(io::Error),
    /// There was no connection, or the server said that it is busy.
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

/// Does what must come before the first request.
pub fn greet(service: Service, mut output: impl Write, input: &mut impl BufRead) -> Result<(), Failure> {
    match service {
        Service::Postgres => {}
        Service::Go | Service::Node => return expect(input, b"+").map(drop),
        Service::Redis | Service::Serve | Service::Nginx => return Ok(()),
    }
    output.write_all(&message(b"", &[b"\0\x03\0\0user\0soak\0database\0postgres\0\0"]))?;
    loop {
        let mut head = [0; 5];
        input.read_exact(&mut head)?;
        let [kind, length @ ..] = head;
        let mut body = Vec::new();
        input.take(u32::from_be_bytes(length).saturating_sub(4).min(4096).into()).read_to_end(&mut body)?;
        match kind {
            b'Z' => return Ok(()),
            b'R' | b'S' | b'K' => {}
            b'E' => return Err(Failure::Refused(body.escape_ascii().to_string())),
            _ => return Err(Failure::Wrong(format!("a greeting has `{}`", head.escape_ascii()))),
        }
    }
}

/// A request to be sent that part of `text`.
pub fn request(service: Service, text: &[u8], part: Range<usize>) -> Vec<u8> {
    let payload = &text[part.clone()];
    match service {
        Service::Redis => {
            let set = format!("MULTI\r\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n", payload.len());
            [set.as_bytes(), payload, b"\r\nGETDEL k\r\nEXEC\r\n"].concat()
        }
        Service::Postgres => message(b"Q", &[b"SELECT '", payload, b"' AS v\0"]),
        Service::Go | Service::Node => frame(payload),
        Service::Serve | Service::Nginx => {
            let (name, last) = (file(&part).0, part.end - 1);
            format!("GET /{name} HTTP/1.1\r\nHost: soak\r\nRange: bytes={}-{last}\r\n\r\n", part.start).into()
        }
    }
}

/// Reads the answer to `request`, and returns its length.
pub fn check(service: Service, text: &[u8], part: Range<usize>, input: &mut impl BufRead) -> Result<usize, Failure> {
    let payload = &text[part.clone()];
    match service {
        Service::Redis => {
            let head = format!("+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n+OK\r\n${}\r\n", payload.len());
            expect(input, &[head.as_bytes(), payload, b"\r\n"].concat())
        }
        Service::Postgres => {
            let one_text_column = message(b"T", &[b"\0\x01v\0", &[0; 9], &[25], &[0xff; 6], &[0; 2]]);
            let row = message(b"D", &[b"\0\x01", &(payload.len() as u32).to_be_bytes(), payload]);
            expect(input, &[one_text_column, row, message(b"C", &[b"SELECT 1\0"]), message(b"Z", &[b"I"])].concat())
        }
        Service::Go | Service::Node => expect(input, &frame(payload)),
        Service::Serve | Service::Nginx => Ok(http_head(&part, input)? + expect(input, payload)?),
    }
}

fn file(part: &Range<usize>) -> (&'static str, usize) {
    FILES[usize::from(part.end > FILES[0].1)]
}

/// What the programs in `servers/` send back.
fn frame(payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes(), payload].concat()
}

/// One of PostgreSQL's messages.
fn message(kind: &[u8], body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    [kind, &(body.len() as u32 + 4).to_be_bytes(), &body].concat()
}

/// The head has dates in it, so only its status, range and length are compared.
fn http_head(part: &Range<usize>, input: &mut impl BufRead) -> Result<usize, Failure> {
    let mut head = b"HTTP/1.1 ".to_vec();
    expect(input, &head)?;
    while !head.ends_with(b"\r\n\r\n") {
        if input.read_until(b'\n', &mut head)? == 0 {
            return Err(Failure::Broken(io::ErrorKind::UnexpectedEof.into()));
        }
    }
    let shown = String::from_utf8_lossy(&head);
    let range = format!("\r\nContent-Range: bytes {}-{}/{}\r\n", part.start, part.end - 1, file(part).1);
    let length = format!("\r\nContent-Length: {}\r\n", part.len());
    match shown.get(9..12) {
        Some("206") if head.is_ascii() && shown.contains(&range) && shown.contains(&length) => Ok(head.len()),
        // That is what nginx and `serve` say when they cannot open a file.
        Some(status @ ("500" | "503")) => Err(Failure::Refused(format!("status {status}"))),
        _ => Err(Failure::Wrong(format!("the head for {part:?} is {shown:?}"))),
    }
}

/// Compares bytes as they arrive, so an answer that is cut off has been checked too.
fn expect(input: &mut impl BufRead, expected: &[u8]) -> Result<usize, Failure> {
    let mut done = 0;
    while done < expected.len() {
        let arrived = input.fill_buf()?;
        let count = arrived.len().min(expected.len() - done);
        if count == 0 {
            return Err(Failure::Broken(io::ErrorKind::UnexpectedEof.into()));
        }
        if arrived[..count] != expected[done..done + count] {
            let same = arrived.iter().zip(&expected[done..]).take_while(|(got, wanted)| got == wanted).count();
            let show = |bytes: &[u8]| bytes[same..bytes.len().min(same + 120)].escape_ascii().to_string();
            let (got, wanted, place) = (show(arrived), show(&expected[done..]), done + same);
            return Err(Failure::Wrong(format!("at {place} of {}: `{got}`, not `{wanted}`", expected.len())));
        }
        input.consume(count);
        done += count;
    }
    Ok(done)
}

#[test]
fn a_wrong_byte_is_told_from_an_early_end() {
    let answer = b"+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n+OK\r\n$3\r\nbcd\r\n";
    let check = |mut input: &[u8]| check(Service::Redis, b"abcde", 1..4, &mut input);
    assert_eq!(check(answer).unwrap(), answer.len());
    for place in 0..answer.len() {
        assert!(matches!(check(&answer[..place]), Err(Failure::Broken(_))));
        assert!(matches!(check(&[&answer[..place], b"!"].concat()), Err(Failure::Wrong(_))));
    }
}
