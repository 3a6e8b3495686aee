//! `copy FROM TO`: copies a file to a new one at the speed of their devices, and counts its lines on the way.

#![allow(unsafe_code)] // `Group::run`.

use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};

use tollfree::Group;
use tollfree::fs::{File, Reader, Writer};

fn copy(from: &Path, to: &Path) -> io::Result<usize> {
    let (mut from, mut to, mut lines) = (Reader::open(from)?, Writer::new(File::create_new(to)?)?, 0);
    // While this works on one part, the devices are busy with the next ones and the last ones.
    while let part @ [_, ..] = from.fill_buf()? {
        let length = part.len();
        lines += part.iter().filter(|&&byte| byte == b'\n').count();
        to.write_all(part)?;
        from.consume(length);
    }
    to.finish()?;
    Ok(lines)
}

fn main() -> io::Result<()> {
    let [from, to] = &std::env::args_os().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("usage: copy FROM TO"));
    };
    // SAFETY: this program keeps no reference in a thread-local.
    let lines = unsafe { Group::new().run(|_| copy(from, to)) }?.remove(0)?;
    println!("copied {lines} lines");
    Ok(())
}

#[test]
fn the_copy_is_whole() -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    let ([from, to], text) = (["from", "to"].map(|name| folder.path().join(name)), "a line\n".repeat(1_000_000));
    std::fs::write(&from, &text)?;
    assert_eq!(copy(&from, &to)?, 1_000_000);
    assert!(std::fs::read_to_string(to)? == text);
    Ok(())
}
