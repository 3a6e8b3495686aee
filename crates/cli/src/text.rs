//! Putting names, amounts and tables in front of a person or a shell, and reading times from one.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

pub use tollfree_job::shell::quote;
use tollfree_observe::spelling::parse_time;

/// The version that every command's JSON has.
pub const JSON_VERSION: u32 = 1;

/// A name from another program, with whatever a terminal would act on spelled out.
pub fn printable(name: &str) -> String {
    name.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

/// A process's name and number, for a message.
pub fn title(name: &str, pid: u32) -> String {
    format!("{} (pid {pid})", printable(name))
}

/// An amount of bytes, such as `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"])
}

/// A length of time, such as `1.5 ms`.
pub fn nanos(count: u64) -> String {
    if count == 0 { "0".into() } else { scaled(count as f64, 1000.0, &["ns", "µs", "ms", "s"]) }
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.95 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{value:.*} {}", usize::from(unit > 0), units[unit])
}

/// A part as a percentage of a whole, or a dash if there is no whole.
pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { format!("{:.1}%", 100.0 * part as f64 / whole as f64) }
}

/// Lines up rows under their headings. A heading that starts with `>` has its column set to the right.
pub fn table(indent: usize, headings: &[&str], rows: &[Vec<String>]) -> String {
    let titles: Vec<_> = headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect();
    let all = || [&titles].into_iter().chain(rows);
    let width = |column: usize| all().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let cell = |((text, heading), &width): ((&String, &&str), &usize)| match heading.starts_with('>') {
        true => format!("{text:>width$}"),
        false => format!("{text:width$}"),
    };
    let line = |row: &Vec<String>| row.iter().zip(headings).zip(&widths).map(cell).collect::<Vec<_>>().join("  ");
    all().map(|row| format!("{:indent$}{}\n", "", line(row).trim_end())).collect()
}

/// Writes to standard output. A reader that has seen enough is no error.
pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Prints a command's JSON, with its version.
pub fn print_json(mut report: serde_json::Value) -> io::Result<()> {
    report["version"] = JSON_VERSION.into();
    print(&format!("{report:#}\n"))
}

/// Likewise for a report that is long lists, of which only one item at a time has to be held as a tree.
pub fn print_json_lists(lists: &mut [(&str, &mut dyn Iterator<Item = serde_json::Value>)]) -> io::Result<()> {
    let mut text = "{".to_owned();
    for (key, items) in lists {
        text += &format!("\n  \"{key}\": [");
        for (index, item) in items.enumerate() {
            text += if index == 0 { "" } else { "," };
            serde_json::to_string_pretty(&item)?.lines().for_each(|line| text.extend(["\n    ", line]));
        }
        text += "\n  ],";
    }
    print(&(text + &format!("\n  \"version\": {JSON_VERSION}\n}}\n")))
}

/// Reads how long to watch: seconds, or any time with a unit.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    let period = parse_time(text).or_else(|problem| parse_time(&format!("{}s", text.trim())).map_err(|_| problem))?;
    let sensible = Duration::from_millis(10)..=Duration::from_secs(3600);
    if sensible.contains(&period) { Ok(period) } else { Err("write a time from 10ms to 1h".into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_letters_and_lose_their_powers() {
        assert_eq!(printable("Zoë's \"café\" 東京"), "Zoë's \"café\" 東京");
        assert_eq!(printable("a\x1b[2J\n\u{202e}\\\""), r#"a\u{1b}[2J\n\u{202e}\\""#);
    }

    #[test]
    fn amounts_never_round_up_to_a_thousand() {
        assert_eq!([0, 999, 1536, 1023 << 10].map(bytes), ["0 B", "999 B", "1.5 KiB", "1.0 MiB"]);
        assert_eq!([999_999, 4_000_000_000_000].map(nanos), ["1.0 ms", "4000.0 s"]);
    }

    #[test]
    fn times_are_read_in_any_usual_spelling() {
        for text in ["1.5", "1.5s", " 1500 ms ", "1500MS", "1500000µs", "1500000μs"] {
            assert_eq!(parse_period(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["", "0", "-1", "1,5", "2h", "soon"] {
            assert!(parse_period(text).is_err(), "{text}");
        }
    }
}
