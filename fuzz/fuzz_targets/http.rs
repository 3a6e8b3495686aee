//! Any bytes from a client of `tollfree serve`.
//!
//! The session must end, must show no file from outside its folder, and must give the same responses however the
//! input is cut into reads.

#![no_main]

use std::os::unix::fs::symlink;
use std::sync::LazyLock;
use std::{fs, path::Path};

use tollfree_httpd::{Session, Site, Step};

const SECRET: &str = "a secret outside the folder";

static SITE: LazyLock<Site> = LazyLock::new(|| {
    // The fuzzer never returns, so a temporary folder would be left behind.
    let outside = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/http-site");
    let root = outside.join("root");
    if !root.exists() {
        fs::create_dir_all(root.join("d")).unwrap();
        fs::write(outside.join("secret"), SECRET).unwrap();
        for (name, length) in [("index.html", 30), ("d/a", 1000), ("empty", 0), ("big", 140_000)] {
            fs::write(root.join(name), "x".repeat(length)).unwrap();
        }
        symlink("../secret", root.join("out")).unwrap();
        symlink("d", root.join("in")).unwrap();
    }
    Site::new(&root).unwrap()
});

/// All that is sent in answer to `input`, which arrives at most `piece` bytes at a time.
fn converse(mut input: &[u8], piece: usize) -> String {
    let (mut session, mut output) = (Session::new(), Vec::new());
    loop {
        match session.step(&SITE, false).expect("the files do not change") {
            Step::Receive(buffer, _) => {
                assert!(!buffer.is_empty(), "a read into no room would look like the end");
                let count = buffer.len().min(piece).min(input.len());
                buffer[..count].copy_from_slice(input.split_off(..count).unwrap());
                session.received(count, false);
            }
            Step::Send(bytes) => {
                let count = bytes.len().min(piece.saturating_mul(100));
                assert!(count > 0);
                output.extend(&bytes[..count]);
                session.sent(count);
            }
            Step::EndOutput => {}
            Step::Close => return String::from_utf8_lossy(&output).into_owned(),
        }
    }
}

/// Dates and multipart boundaries differ from one answer to the next, but their lengths do not.
fn outline(output: &str) -> (usize, Vec<&str>) {
    (output.len(), output.split("HTTP/1.1 ").filter_map(|response| response.get(..3)).collect())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (whole, cut) = (converse(input, usize::MAX), converse(input, 1 + input.len() % 61));
    assert!(whole.is_empty() || whole.starts_with("HTTP/1.1 "));
    assert!(!whole.contains(SECRET));
    assert_eq!(outline(&whole), outline(&cut), "{whole:.400}\n{cut:.400}");
});
