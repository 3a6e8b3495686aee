//! An HTTP client that sends exactly what it is told to. It shares no code with the server.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// Turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Client(BufReader<TcpStream>);

pub struct Reply {
    pub status: u16,
    /// By their names in lower case.
    pub fields: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.socket().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn get(&mut self, target: &str) -> Reply {
        self.get_with(target, &[])
    }

    pub fn get_with(&mut self, target: &str, fields: &[&str]) -> Reply {
        let fields: String = fields.iter().flat_map(|field| [field, "\r\n"]).collect();
        self.send(format!("GET {target} HTTP/1.1\r\nHost: test\r\n{fields}\r\n")).reply()
    }

    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if reply.status != 304 {
            reply.body = vec![0; reply.field("content-length").parse().unwrap()];
            self.0.read_exact(&mut reply.body).unwrap();
        }
        reply
    }

    /// Leaves the body unread.
    pub fn head(&mut self) -> Reply {
        let line = self.line();
        let status = line.strip_prefix("HTTP/1.1 ").unwrap_or_else(|| panic!("not a status line: {line:?}"));
        let mut reply = Reply { status: status[..3].parse().unwrap(), fields: BTreeMap::new(), body: Vec::new() };
        while let Some((name, value)) = self.line().split_once(": ") {
            assert!(reply.fields.insert(name.to_lowercase(), value.into()).is_none(), "{name} came twice");
        }
        assert!(reply.field("date").ends_with(" GMT"));
        reply
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line.strip_suffix("\r\n").unwrap_or_else(|| panic!("the response ended at {line:?}")).into()
    }

    /// Up to `most` bytes of a body. Fewer come only if the connection ends, in whatever way.
    pub fn take(&mut self, most: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        let outcome = self.0.by_ref().take(most).read_to_end(&mut bytes);
        assert!(!outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock), "the response hangs");
        bytes
    }

    /// How many more bytes come before an orderly close.
    pub fn rest(&mut self) -> io::Result<u64> {
        io::copy(&mut self.0, &mut io::sink())
    }

    #[track_caller]
    pub fn assert_closed(&mut self) {
        assert_eq!(self.rest().unwrap(), 0, "more came before the close");
    }
}

impl Reply {
    /// Empty if there is none.
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    /// The status and the body.
    pub fn summary(&self) -> (u16, &str) {
        (self.status, str::from_utf8(&self.body).unwrap())
    }
}
