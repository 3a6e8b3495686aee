//! The `TOLLFREE_*` variables: their names, their spellings and what they select.
//!
//! This runs inside other people's processes, perhaps before `main`, so it never allocates and never panics. An address
//! list stays the bytes that the environment holds: it is checked once, and read again for each question.
//!
//! A list separates its addresses with commas. Inside an address, `\,` is a comma and `\\` is a backslash.

use core::ffi::CStr;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::{fmt, iter};

/// The variable that lists the only addresses to promote.
pub const ONLY: &CStr = c"TOLLFREE_ONLY";
/// The variable that lists addresses never to promote.
pub const EXCEPT: &CStr = c"TOLLFREE_EXCEPT";
/// The variable behind [`Settings::off`].
pub const OFF: &CStr = c"TOLLFREE_OFF";
/// The variable behind [`Settings::spin`].
pub const SPIN: &CStr = c"TOLLFREE_SPIN";
/// The variable behind [`Settings::promote_after`].
pub const PROMOTE_AFTER: &CStr = c"TOLLFREE_PROMOTE_AFTER";
/// The variable behind [`Settings::max_memory`].
pub const MAX_MEMORY: &CStr = c"TOLLFREE_MAX_MEMORY";
/// The variable behind [`Settings::rendezvous`].
pub const RENDEZVOUS: &CStr = c"TOLLFREE_RENDEZVOUS";
/// The variable behind [`Settings::filters_at_launch`].
pub const SECCOMP_FILTERS: &CStr = c"TOLLFREE_SECCOMP_FILTERS";

/// The size of `sockaddr_un::sun_path`.
const LONGEST_NAME: usize = 108;
/// A longer path would be copied to the heap for each system call.
const LONGEST_FOLDER: usize = 255;

/// What the user chose for one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings<'a> {
    /// Whether the library is to do nothing at all.
    pub off: bool,
    /// How many reads plus writes make a connection busy, unless that is to be guessed from earlier connections.
    pub promote_after: Option<u32>,
    /// The most shared memory that the process maps, in bytes.
    pub max_memory: u64,
    /// Whether a waiting thread may spin before it sleeps.
    pub spin: bool,
    /// How many seccomp filters the launcher was under. A program that is under more stays in the kernel.
    pub filters_at_launch: Option<u32>,
    /// Where ends in different network namespaces meet.
    pub rendezvous: Rendezvous<'a>,
    only: List<'a>,
    except: List<'a>,
}

/// The choice of a rendezvous folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rendezvous<'a> {
    /// [`USUAL`](Self::USUAL), if it exists.
    Default,
    /// The folder with this absolute path.
    Named(&'a [u8]),
    /// None.
    Off,
}

impl<'a> Rendezvous<'a> {
    /// The default folder.
    pub const USUAL: &'static str = "/run/tollfree";

    /// Reads an absolute path, or `off`.
    pub fn parse(value: &'a [u8]) -> Result<Self, Problem> {
        match value {
            _ if value.trim_ascii().eq_ignore_ascii_case(b"off") => Ok(Self::Off),
            _ if value.len() > LONGEST_FOLDER => Err(Problem::LONG_FOLDER),
            [b'/', ..] => Ok(Self::Named(value)),
            _ => Err(Problem::FOLDER),
        }
    }

    /// The folder's path.
    pub fn path(self) -> Option<&'a [u8]> {
        match self {
            Self::Default => Some(Self::USUAL.as_bytes()),
            Self::Named(path) => Some(path),
            Self::Off => None,
        }
    }
}

/// The listening end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener<'a> {
    /// A TCP address.
    Tcp(SocketAddr),
    /// A Unix path, as it was bound. Trailing NULs are ignored.
    Path(&'a [u8]),
    /// An abstract Unix name, without its leading NUL. Trailing NULs are ignored.
    Abstract(&'a [u8]),
    /// Either end of a `socketpair`.
    Unnamed,
}

impl<'a> Settings<'a> {
    /// The settings when no variable is set.
    pub const DEFAULT: Self = Self {
        off: false,
        promote_after: None,
        max_memory: 1 << 30,
        spin: true,
        filters_at_launch: None,
        rendezvous: Rendezvous::Default,
        only: List(b""),
        except: List(b""),
    };

    /// The settings of a process that is switched off.
    pub const OFF: Self = Self { off: true, ..Self::DEFAULT };

    /// Reads the variables through `get`. An empty variable counts as unset.
    pub fn from_variables(get: impl Fn(&'static CStr) -> Option<&'a [u8]>) -> Result<Self, Invalid<'a>> {
        let variable = |name| Variable { name, value: get(name).unwrap_or_default() };
        if variable(OFF).parse_or(false, parse_flag)? {
            // A mistake in another variable must not get in the way of this one.
            return Ok(Self::OFF);
        }
        Ok(Self {
            off: false,
            promote_after: variable(PROMOTE_AFTER).parse_or(None, |value| parse_count(value).map(Some))?,
            max_memory: variable(MAX_MEMORY).parse_or(Self::DEFAULT.max_memory, parse_size)?,
            spin: variable(SPIN).parse_or(Self::DEFAULT.spin, parse_spin)?,
            filters_at_launch: variable(SECCOMP_FILTERS).parse_or(None, |value| parse_count(value).map(Some))?,
            rendezvous: variable(RENDEZVOUS).parse_or(Self::DEFAULT.rendezvous, Rendezvous::parse)?,
            only: variable(ONLY).parse_or(Self::DEFAULT.only, List::parse)?,
            except: variable(EXCEPT).parse_or(Self::DEFAULT.except, List::parse)?,
        })
    }

    /// Whether connections to this listener may be promoted.
    pub fn allows(&self, listener: Listener<'_>) -> bool {
        !self.except.contains(listener) && (self.only.entries().next().is_none() || self.only.contains(listener))
    }
}

struct Variable<'a> {
    name: &'static CStr,
    value: &'a [u8],
}

impl<'a> Variable<'a> {
    fn parse_or<T>(self, default: T, parse: fn(&'a [u8]) -> Result<T, Problem>) -> Result<T, Invalid<'a>> {
        if self.value.trim_ascii().is_empty() {
            return Ok(default);
        }
        parse(self.value).map_err(|problem| Invalid { variable: self.name, value: self.value, problem })
    }
}

/// A variable that cannot be used. It displays as one line with the name, the value and the fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invalid<'a> {
    variable: &'static CStr,
    value: &'a [u8],
    problem: Problem,
}

impl fmt::Display for Invalid<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (variable, value) = (self.variable.to_bytes().escape_ascii(), self.value.escape_ascii());
        write!(out, "invalid value '{value}' for {variable}: {}", self.problem)
    }
}

impl core::error::Error for Invalid<'_> {}

/// What is wrong with a value. It displays as the fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Problem(&'static str);

impl Problem {
    const COUNT: Self = Self("write a whole number from 0 to 4294967295 in plain digits, such as 128");
    const FLAG: Self = Self("write 1 or 0");
    const SPIN: Self = Self("write auto or off");
    const SIZE: Self = Self("write a number and a unit (B, K, M, G or T), such as 512M or 1.5GiB");
    const SEPARATOR: Self = Self("the separator is ambiguous: write 1500M or 1.5G, with at most two decimals");
    const HUGE: Self = Self("the size does not fit in 64 bits: write one below 16777216T");
    const FOLDER: Self = Self("write a folder's path that starts with /, or off");
    const LONG_FOLDER: Self = Self("the folder's path may have at most 255 bytes");
    const PORT: Self = Self("write a port from 1 to 65535");
    const LONG: Self = Self("a Unix socket's name has at most 108 bytes: write the name that the server binds");
    const ADDRESS: Self =
        Self("write PORT, IP:PORT, [IPv6]:PORT, localhost:PORT, @NAME, or a Unix path that starts with / or ./");
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.0)
    }
}

impl core::error::Error for Problem {}

/// Reads `auto` as true and `off` as false.
pub fn parse_spin(value: &[u8]) -> Result<bool, Problem> {
    match value.trim_ascii() {
        word if word.eq_ignore_ascii_case(b"auto") => Ok(true),
        word if word.eq_ignore_ascii_case(b"off") => Ok(false),
        _ => Err(Problem::SPIN),
    }
}

fn parse_flag(value: &[u8]) -> Result<bool, Problem> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| value.trim_ascii().eq_ignore_ascii_case(word.as_bytes()));
    let (yes, no) = (is_any(["1", "true", "yes"]), is_any(["0", "false", "no"]));
    if yes || no { Ok(yes) } else { Err(Problem::FLAG) }
}

/// Reads a whole number.
pub fn parse_count(value: &[u8]) -> Result<u32, Problem> {
    from_text(value.trim_ascii()).ok_or(Problem::COUNT)
}

/// Reads a size in bytes, such as `512M`, `1.5GiB` or `1 gb`. Every unit is a power of 1024.
pub fn parse_size(value: &[u8]) -> Result<u64, Problem> {
    let (whole, rest) = split_digits(value.trim_ascii());
    let (decimals, unit) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
    if whole.is_empty() && decimals.is_empty() {
        return Err(Problem::SIZE);
    }
    // `1.500M` and `1,500M` are one and a half to some people, and fifteen hundred to others.
    let hundredths = match (decimals, unit) {
        (_, [b',' | b'.', ..]) | ([_, _, _, ..], _) => return Err(Problem::SEPARATOR),
        ([], _) => 0,
        ([tenths], _) => (tenths - b'0') * 10,
        ([tenths, hundredths], _) => (tenths - b'0') * 10 + (hundredths - b'0'),
    };
    let unit = bytes_in(unit).filter(|&unit| unit > 1 || decimals.is_empty()).ok_or(Problem::SIZE)?;
    let whole: Option<u64> = if whole.is_empty() { Some(0) } else { from_text(whole) };
    whole
        .and_then(|whole| whole.checked_mul(unit)?.checked_add(u64::from(hundredths) * unit / 100))
        .ok_or(Problem::HUGE)
}

fn bytes_in(unit: &[u8]) -> Option<u64> {
    // Text pasted from a page often has a no-break space before the unit.
    let unit = str::from_utf8(unit).ok()?.trim().as_bytes();
    let is_one_of = |word: &[u8], words: &[&str]| words.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()));
    if is_one_of(unit, &["", "b", "bytes"]) {
        return Some(1);
    }
    let (prefix, rest) = unit.split_first()?;
    let power = b"kmgt".iter().position(|known| known.eq_ignore_ascii_case(prefix))? + 1;
    is_one_of(rest, &["", "b", "i", "ib"]).then_some(1 << (10 * power))
}

/// Checks one address, as it is typed after `--only` or `--except`, and spells it as an entry of a list.
pub fn parse_address(value: &[u8]) -> Result<impl Iterator<Item = u8>, Problem> {
    Address::parse(value, value.len())?;
    Ok(value.iter().flat_map(|&byte| matches!(byte, b',' | b'\\').then_some(b'\\').into_iter().chain([byte])))
}

/// Addresses separated by commas, all of them valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct List<'a>(&'a [u8]);

impl<'a> List<'a> {
    fn parse(value: &'a [u8]) -> Result<Self, Problem> {
        Self(value).entries().try_for_each(|entry| entry.map(drop))?;
        Ok(Self(value))
    }

    fn entries(self) -> impl Iterator<Item = Result<Address<'a>, Problem>> {
        let mut escaped = false;
        let is_separator = move |&byte: &u8| {
            let separates = byte == b',' && !escaped;
            escaped = byte == b'\\' && !escaped;
            separates
        };
        let entries = self.0.split(is_separator).filter(|entry| !entry.trim_ascii().is_empty());
        entries.map(|entry| Address::parse(entry, unescape(entry).count()))
    }

    fn contains(self, listener: Listener<'_>) -> bool {
        self.entries().flatten().any(|address| address.matches(listener))
    }
}

/// One entry of a list. Names keep their escapes.
#[derive(Clone, Copy)]
enum Address<'a> {
    Tcp(SocketAddr),
    Localhost(u16),
    Path(&'a [u8]),
    Abstract(&'a [u8]),
}

impl<'a> Address<'a> {
    fn parse(entry: &'a [u8], unescaped_length: usize) -> Result<Self, Problem> {
        // A name may end in a space, so only its start is trimmed.
        let text = entry.trim_ascii_start();
        let (address, unbound) = match text {
            [b'@', name @ ..] if !name.is_empty() => (Self::Abstract(name), 0),
            [b'.', b'/', ..] => (Self::Path(text), "./".len()),
            [b'/', ..] | [b'.', b'.', b'/', ..] => (Self::Path(text), 0),
            _ => return Self::parse_tcp(text.trim_ascii_end()),
        };
        let indent = entry.len() - text.len();
        if unescaped_length > indent + unbound + LONGEST_NAME { Err(Problem::LONG) } else { Ok(address) }
    }

    fn parse_tcp(text: &[u8]) -> Result<Self, Problem> {
        let mut parts = text.rsplitn(2, |&byte| byte == b':');
        let (port, host) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        if port.is_empty() || !port.iter().all(u8::is_ascii_digit) {
            return Err(Problem::ADDRESS);
        }
        let port = from_text(port).filter(|&port| port != 0).ok_or(Problem::PORT);
        let ip = match host {
            b"" | b"*" => Some(IpAddr::V4(Ipv4Addr::UNSPECIFIED)),
            [b'[', inside @ .., b']'] => from_text(inside).map(IpAddr::V6),
            _ if host.eq_ignore_ascii_case(b"localhost") => return Ok(Self::Localhost(port?)),
            _ => from_text(host).map(IpAddr::V4),
        };
        Ok(Self::Tcp(SocketAddr::new(ip.ok_or(Problem::ADDRESS)?, port?)))
    }

    fn matches(self, listener: Listener<'_>) -> bool {
        match (self, listener) {
            (Self::Tcp(ours), Listener::Tcp(theirs)) => ours.port() == theirs.port() && same_ip(ours.ip(), theirs.ip()),
            (Self::Localhost(port), Listener::Tcp(_)) => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
                .into_iter()
                .any(|ip| Self::Tcp(SocketAddr::new(ip, port)).matches(listener)),
            (Self::Path(ours), Listener::Path(theirs)) => same_path(ours, without_padding(theirs)),
            (Self::Abstract(ours), Listener::Abstract(theirs)) => same_name(ours, without_padding(theirs)),
            _ => false,
        }
    }
}

fn same_ip(one: IpAddr, other: IpAddr) -> bool {
    let (one, other) = (one.to_canonical(), other.to_canonical());
    one == other || one.is_unspecified() || other.is_unspecified()
}

/// Compares spellings, apart from `.` and doubled slashes. The server may see another file system than we do.
fn same_path(escaped: &[u8], bound: &[u8]) -> bool {
    fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        path.split(|&byte| byte == b'/').filter(|part| !matches!(part, [] | [b'.']))
    }
    let mut theirs = components(bound);
    escaped.starts_with(b"/") == bound.starts_with(b"/")
        && components(escaped).all(|ours| theirs.next().is_some_and(|theirs| same_name(ours, theirs)))
        && theirs.next().is_none()
}

fn same_name(escaped: &[u8], plain: &[u8]) -> bool {
    unescape(escaped).eq(plain.iter().copied())
}

fn without_padding(mut name: &[u8]) -> &[u8] {
    while let [rest @ .., 0] = name {
        name = rest;
    }
    name
}

fn unescape(mut text: &[u8]) -> impl Iterator<Item = u8> {
    iter::from_fn(move || match text {
        [b'\\', byte @ (b',' | b'\\'), rest @ ..] | [byte, rest @ ..] => {
            text = rest;
            Some(*byte)
        }
        [] => None,
    })
}

fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at_checked(text.iter().take_while(|byte| byte.is_ascii_digit()).count()).unwrap_or_default()
}

fn from_text<T: core::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
