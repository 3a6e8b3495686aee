//! Parses a request's head, and works out where the request ends.

use std::mem::MaybeUninit;

use httparse::{Error, Header, Status};

use super::status::Refusal;

pub const MAX_HEAD: usize = 16 << 10;
const MAX_LINE: usize = 8 << 10;
pub const MAX_FIELDS: usize = 100;
/// A body is never used. Up to this size it is skipped, so that the connection can go on.
const MAX_BODY: u64 = 64 << 10;

/// Space for the header fields of one request.
pub type Fields<'a> = [MaybeUninit<Header<'a>>; MAX_FIELDS];

pub struct Request<'a> {
    pub method: &'a str,
    pub target: &'a str,
    pub head_len: usize,
    pub body_len: u64,
    pub after: After,
    /// Whether there is a `Range` or an `If-*` field.
    pub is_qualified: bool,
    fields: &'a [Header<'a>],
}

/// What becomes of the connection after the response.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum After {
    Persist,
    /// As `Persist`, for an HTTP/1.0 client, which has to be told.
    KeepAlive,
    /// The client asked for it, and has nothing more to send.
    Close,
    /// The client may still be sending. A plain close would answer that with a reset, which can destroy the response.
    Linger,
}

impl<'a> Request<'a> {
    /// `None` if more input is needed. After an error, nobody can tell where the next request starts.
    pub fn parse<'b: 'a>(input: &'b [u8], space: &'a mut Fields<'b>) -> Result<Option<Self>, Refusal> {
        if input.len() > MAX_LINE + 1 && !input[..MAX_LINE + 2].contains(&b'\n') {
            return Err(Refusal::LONG_LINE);
        }
        let mut head = httparse::Request::new(&mut []);
        let head_len = match head.parse_with_uninit_headers(input, space).map_err(|error| explain(error, input))? {
            Status::Complete(len) => len,
            Status::Partial if input.len() >= MAX_HEAD => return Err(Refusal::LONG_HEAD),
            Status::Partial => return Ok(None),
        };
        let (method, target) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
        let mut request = Self {
            method,
            target,
            head_len,
            body_len: 0,
            after: After::Persist,
            is_qualified: false,
            fields: head.headers,
        };
        request.read_fields(head.version == Some(0))?;
        Ok(Some(request))
    }

    /// The value of each field called `name`.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.fields.iter().filter(move |field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
    }

    /// The value of a field that makes sense only once.
    pub fn only_value(&self, name: &str) -> Option<&'a str> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none()).and_then(|value| str::from_utf8(value).ok())
    }

    fn read_fields(&mut self, is_old: bool) -> Result<(), Refusal> {
        let (mut hosts, mut length, mut coding) = (0, None, None);
        let (mut close, mut keep_alive, mut expects) = (false, false, false);
        for &Header { name, value } in self.fields {
            let is = |known: &str| name.eq_ignore_ascii_case(known);
            if is("host") {
                hosts += 1;
                if !value.iter().all(|byte| byte.is_ascii_graphic() && !b"/\\?#@\"<>".contains(byte)) {
                    return Err(Refusal::malformed("Host is not a host name"));
                }
            } else if is("connection") {
                close |= items(value).any(|item| item.eq_ignore_ascii_case(b"close"));
                keep_alive |= items(value).any(|item| item.eq_ignore_ascii_case(b"keep-alive"));
            } else if is("content-length") {
                let this = number(value).filter(|&this| length.is_none_or(|other| other == this));
                length = Some(this.ok_or(Refusal::malformed("Content-Length is not one number"))?);
            } else if is("transfer-encoding") {
                coding = Some(items(value).next_back().unwrap_or_default());
            } else if is("expect") && !is_old {
                expects = value.eq_ignore_ascii_case(b"100-continue").then_some(true).ok_or(Refusal::EXPECTATION)?;
            } else if is("range") || name.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("if-")) {
                self.is_qualified = true;
            }
        }
        if hosts > 1 || (hosts == 0 && !is_old) {
            return Err(Refusal::malformed("there must be one Host field"));
        }
        if coding.is_some_and(|last| is_old || length.is_some() || !last.eq_ignore_ascii_case(b"chunked")) {
            return Err(Refusal::malformed("Transfer-Encoding leaves the body's length in doubt"));
        }
        self.body_len = length.unwrap_or(0);
        if self.body_len > MAX_BODY {
            return Err(Refusal::LONG_BODY);
        }
        let (ends, has_body) = (close || (is_old && !keep_alive), self.body_len > 0);
        self.after = match () {
            // Chunks are not followed, and a client that expects 100 may or may not send its body after a final status.
            () if coding.is_some() || (has_body && (expects || ends)) => After::Linger,
            () if ends => After::Close,
            () if is_old => After::KeepAlive,
            () => After::Persist,
        };
        Ok(())
    }
}

/// The items of a comma-separated list.
pub fn items(list: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Decimal digits and nothing else. A number too large to hold is as good as the largest.
pub fn number(digits: &[u8]) -> Option<u64> {
    let append = |sum: u64, &digit| Some(sum.saturating_mul(10).saturating_add(char::from(digit).to_digit(10)?.into()));
    digits.iter().try_fold(0, append).filter(|_| !digits.is_empty())
}

/// Rewrites a request line's `HTTP/1.2` to `HTTP/1.9` as `HTTP/1.1`, and says whether it did.
///
/// RFC 9110, section 2.5, has such a request served as the highest minor version that is known. The parser refuses it.
pub fn lower_minor_version(input: &mut [u8]) -> bool {
    let third_word = input.splitn_mut(3, |&byte| byte == b' ').nth(2);
    let Some([b'H', b'T', b'T', b'P', b'/', b'1', b'.', minor @ b'2'..=b'9', ..]) = third_word else { return false };
    *minor = b'1';
    true
}

fn explain(error: Error, input: &[u8]) -> Refusal {
    match error {
        Error::TooManyHeaders => Refusal::MANY_FIELDS,
        Error::HeaderName | Error::HeaderValue => Refusal::malformed("a header field is malformed"),
        Error::Version => match input.splitn(3, |&byte| byte == b' ').nth(2).and_then(|it| it.strip_prefix(b"HTTP/")) {
            Some([b'0' | b'2'..=b'9', ..]) => Refusal::VERSION,
            _ => Refusal::malformed("the request line does not end in HTTP/1.0 or HTTP/1.1"),
        },
        _ => Refusal::malformed("the request line or a line ending is malformed"),
    }
}
