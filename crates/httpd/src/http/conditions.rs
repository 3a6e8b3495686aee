//! Conditional requests, in the order of RFC 9110, section 13.2.2.

use httpdate::parse_http_date;

use super::request::{Request, items};
use crate::files::Document;

pub enum Verdict {
    Proceed,
    NotModified,
    Failed,
}

pub fn judge(request: &Request, document: &Document) -> Verdict {
    // `None` where the field is absent. Our tags hold no comma, so splitting someone else's does no harm.
    let lists = |name, weak_too: bool| {
        let matches = |tag: &[u8]| {
            tag == b"*" || tag.strip_prefix(b"W/").filter(|_| weak_too).unwrap_or(tag) == document.tag.as_bytes()
        };
        request.values(name).map(|list| items(list).any(matches)).reduce(|one, other| one || other)
    };
    let unchanged_since = |name| Some(document.modified <= parse_http_date(request.only_value(name)?).ok()?);

    if lists("if-match", false).or_else(|| unchanged_since("if-unmodified-since")) == Some(false) {
        Verdict::Failed
    } else if lists("if-none-match", true).or_else(|| unchanged_since("if-modified-since")) == Some(true) {
        Verdict::NotModified
    } else {
        Verdict::Proceed
    }
}

/// Whether the parts that the client has already, if it says so, come from this version of the file.
pub fn allows_ranges(request: &Request, document: &Document) -> bool {
    let is_current =
        |version| version == document.tag || parse_http_date(version).is_ok_and(|at| at == document.modified);
    request.values("if-range").next().is_none() || request.only_value("if-range").is_some_and(is_current)
}
