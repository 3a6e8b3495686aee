//! From a request's target to a name inside the folder, and back.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::status::Refusal;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The path as the client spelled it, and the query with its `?`.
pub fn split(target: &str) -> Result<(&str, &str), Refusal> {
    let (path, query) = target.split_at(target.bytes().position(|byte| byte == b'?').unwrap_or(target.len()));
    if path.starts_with('/') {
        return Ok((path, query));
    }
    match path.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https") => {
            Ok((rest.find('/').map_or("/", |start| &rest[start..]), query))
        }
        _ => Err(Refusal::malformed("the target is neither a path nor an http URL")),
    }
}

/// A relative name with no empty, `.` or `..` part. That of a folder is empty or ends in `/`.
pub fn decode(path: &str) -> Result<Vec<u8>, Refusal> {
    let is_escape = |rest: &str| rest.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit));
    if !path.split('%').skip(1).all(is_escape) {
        return Err(Refusal::malformed("a % in the path is not followed by two hexadecimal digits"));
    }
    let decoded: Vec<u8> = percent_decode_str(path).collect();
    if decoded.contains(&0) {
        return Err(Refusal::malformed("the path has a null byte"));
    }
    let (mut parts, mut is_folder) = (Vec::new(), true);
    for part in decoded.split(|&byte| byte == b'/') {
        is_folder = matches!(part, b"" | b"." | b"..");
        if part == b".." {
            parts.pop().ok_or(Refusal::malformed("the path leads above the root"))?;
        } else if !is_folder {
            parts.push(part);
        }
    }
    parts.extend(is_folder.then_some(&b""[..]));
    Ok(parts.join(&b'/'))
}

/// Where to send a client that named a folder without the final slash. It cannot be read as another host's address.
pub fn folder_location(name: &[u8], query: &str) -> String {
    format!("/{}/{query}", percent_encode(name, ESCAPED))
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn no_decoded_name_can_climb(path in "(/|\\.|\\.\\.|%2e|%2F|%25|a){0,12}") {
        if let Ok(name) = decode(&format!("/{path}")) {
            assert!(!name.starts_with(b"/") && name.split(|&byte| byte == b'/').all(|part| part != b".."));
        }
    }
}
