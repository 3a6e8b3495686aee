//! The files of an installation. Manual pages and completions come from the parser, so they list what it accepts.

use std::{fs, io};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use self::Contents::{Link, Regular};
use crate::delivery;

/// Where the library goes. The command looks for it in `../lib`.
pub(super) const LIBRARY: &str = "lib/libtollfree.so";

/// The library's soname, which programs that were linked with it ask the loader for. This is the link, and not the
/// file, so that `LD_PRELOAD` and what is mounted into containers need no version.
const SONAME: &str = "lib/libtollfree.so.1";

const HEADER: &str = include_str!("../../../ffi/include/tollfree.h");
const JOB_HEADER: &str = include_str!("../../../ffi/include/tollfree_job.h");
/// This file finds the prefix from its own place, so a prefix can be moved.
const PKG_CONFIG: &str = include_str!("../../../ffi/tollfree.pc.in");

const PROGRAM: u32 = 0o755;
const DATA: u32 = 0o644;

/// One file, with its path from the prefix.
pub(super) struct File {
    pub path: String,
    pub contents: Contents,
}

pub(super) enum Contents {
    /// A mode, and the bytes.
    Regular(u32, Vec<u8>),
    /// A symbolic link to this name.
    Link(&'static str),
}

/// Everything to install, in order: a new command finds its library already there.
pub(super) fn all(parser: &Command) -> io::Result<Vec<File>> {
    let mut parser = without_hidden_commands(parser);
    let completions = |shell| completions(shell, parser.clone());
    let table = [
        (LIBRARY, Regular(DATA, delivery::LIBRARY.to_vec())),
        (SONAME, Link("libtollfree.so")),
        ("include/tollfree.h", Regular(DATA, HEADER.into())),
        ("include/tollfree_job.h", Regular(DATA, JOB_HEADER.into())),
        ("lib/pkgconfig/tollfree.pc", Regular(DATA, PKG_CONFIG.replace("@VERSION@", env!("CARGO_PKG_VERSION")).into())),
        ("bin/tollfree", Regular(PROGRAM, own_image()?)),
        ("share/bash-completion/completions/tollfree", Regular(DATA, completions(Shell::Bash))),
        ("share/zsh/site-functions/_tollfree", Regular(DATA, completions(Shell::Zsh))),
        ("share/fish/vendor_completions.d/tollfree.fish", Regular(DATA, completions(Shell::Fish))),
    ];
    let mut files = Vec::from(table.map(|(path, contents)| File { path: path.into(), contents }));
    // This names each subcommand's page, such as `tollfree-run`.
    parser.build();
    add_manuals(&parser, &mut files)?;
    Ok(files)
}

/// The link reaches the running image even after its path has been given to another file.
fn own_image() -> io::Result<Vec<u8>> {
    fs::read("/proc/self/exe").map_err(|error| io::Error::other(format!("cannot read /proc/self/exe: {error}")))
}

/// The parser without its hidden subcommands, which the completion generators would offer.
fn without_hidden_commands(whole: &Command) -> Command {
    Command::new("tollfree")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
}

fn completions(shell: Shell, mut parser: Command) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut parser, "tollfree", &mut script);
    script
}

fn add_manuals(command: &Command, files: &mut Vec<File>) -> io::Result<()> {
    let page = Man::new(command.clone()).source(concat!("tollfree ", env!("CARGO_PKG_VERSION")));
    let mut contents = Vec::new();
    page.render(&mut contents)?;
    files.push(File { path: format!("share/man/man1/{}", page.get_filename()), contents: Regular(DATA, contents) });
    command.get_subcommands().try_for_each(|command| add_manuals(command, files))
}
