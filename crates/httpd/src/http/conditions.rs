//! Conditional requests, in the order of RFC 9110, section 13.2.2.

use httpdate::parse_http_date;

use super::request::{Request, items};
use crate::files::{Dates, Document, Meaning};

pub enum Verdict {
    Proceed,
    NotModified,
    Failed,
}

pub fn evaluate(request: &Request, document: &Document, dates: &Dates) -> Verdict {
    // `None` where the field is absent. Our tags hold no comma, so splitting someone else's does no harm.
    let lists = |name, weak_too: bool| {
        let matches = |tag: &[u8]| {
            tag == b"*" || tag.strip_prefix(b"W/").filter(|_| weak_too).unwrap_or(tag) == document.tag.as_bytes()
        };
        request.values(name).map(|list| items(list).any(matches)).reduce(|one, other| one || other)
    };
    // A strict comparison also fails for a date that has stood for another version.
    let unchanged_since = |name, strict: bool| {
        let date = parse_http_date(request.only_value(name)?).ok()?;
        Some(document.modified <= date && !(strict && document.meaning_of(date, dates) == Meaning::AnotherVersion))
    };
    // A client that asks for a range may join it to what it has. Any other would only be refused for good.
    let may_join = || request.values("range").next().is_some();

    if lists("if-match", false).or_else(|| unchanged_since("if-unmodified-since", may_join())) == Some(false) {
        Verdict::Failed
    } else if lists("if-none-match", true).or_else(|| unchanged_since("if-modified-since", true)) == Some(true) {
        Verdict::NotModified
    } else {
        Verdict::Proceed
    }
}

/// Whether the parts that the client has already, if it says so, come from this version of the file.
///
/// That takes a strong validator (section 13.1.5). A date is one only if no two versions have had it (section 8.8.2.2).
pub fn allows_ranges(request: &Request, document: &Document, dates: &Dates) -> bool {
    let is_strong = |date| document.is_date_final && document.meaning_of(date, dates) == Meaning::OnlyThisVersion;
    let is_current = |version| {
        version == document.tag || parse_http_date(version).is_ok_and(|at| at == document.modified && is_strong(at))
    };
    request.values("if-range").next().is_none() || request.only_value("if-range").is_some_and(is_current)
}
