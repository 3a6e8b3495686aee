//! Variables, spelled so that each reader gets back exactly their bytes.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Map, Value};

use super::sandbox::Need;
use crate::failure::Failure;
use crate::text::{JSON_VERSION, quote};

/// `export` commands for a POSIX shell or fish.
pub(super) fn shell(variables: &[(OsString, OsString)]) -> Vec<u8> {
    variables
        .iter()
        .flat_map(|(name, value)| [b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat())
        .collect()
}

/// A unit's drop-in.
pub(super) fn drop_in(variables: &[(OsString, OsString)], needs: &[Need]) -> Result<String, Failure> {
    let mut unit = String::from("[Service]\n");
    for (name, value) in variables {
        let text = text(name, value, "systemd")?;
        // systemd would skip the line, and so drop an `--except`.
        if text.contains(is_noncharacter) {
            return Err(not_text(name, value, "systemd"));
        }
        let _ = writeln!(unit, "Environment=\"{}={}\"", name.display(), escaped(text));
    }
    needs.iter().for_each(|Need { why, setting }| _ = writeln!(unit, "# {why}\n{setting}"));
    Ok(unit)
}

/// Text for between double quotes, where systemd reads C escapes and `%` specifiers, and gives `$` no meaning.
pub(super) fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '%' => escaped.push_str("%%"),
            '"' | '\\' => escaped.extend(['\\', character]),
            _ if character.is_ascii_control() => _ = write!(escaped, "\\x{:02x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// One JSON object, with its version first.
pub(super) fn json(variables: &[(OsString, OsString)], needs: Option<&[Need]>) -> Result<String, Failure> {
    let mut object = Map::new();
    for (name, value) in variables {
        object.insert(name.display().to_string(), text(name, value, "JSON")?.into());
    }
    let settings = needs.map(|needs| Value::from_iter(needs.iter().map(|need| need.setting.as_str())));
    let settings = settings.map(|settings| format!(",\"settings\":{settings}")).unwrap_or_default();
    Ok(format!("{{\"version\":{JSON_VERSION},\"variables\":{}{settings}}}\n", Value::Object(object)))
}

fn text<'a>(name: &OsStr, value: &'a OsStr, reader: &str) -> Result<&'a str, Failure> {
    value.to_str().ok_or_else(|| not_text(name, value, reader))
}

fn is_noncharacter(character: char) -> bool {
    ('\u{fdd0}'..='\u{fdef}').contains(&character) || u32::from(character) & 0xfffe == 0xfffe
}

fn not_text(name: &OsStr, value: &OsStr, reader: &str) -> Failure {
    let (name, value) = (name.display(), value.as_bytes().escape_ascii());
    Failure::own(format_args!("{reader} cannot hold '{value}' for {name}, which is not UTF-8 text: use `tollfree run`"))
}
