//! The files of an installation. Manual pages and completions come from the parser, so they list what it accepts.

use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::delivery;

/// Where the library goes. The command looks for it in `../lib`.
pub(super) const LIBRARY: &str = "lib/libtollfree.so";

const PROGRAM: u32 = 0o755;
const DATA: u32 = 0o644;

/// One file, with its path from the prefix.
pub(super) struct File {
    pub path: String,
    pub mode: u32,
    pub contents: Vec<u8>,
}

/// Everything to install, in order: a new command finds its library already there.
pub(super) fn all() -> io::Result<Vec<File>> {
    let table = [
        (LIBRARY, DATA, delivery::LIBRARY.to_vec()),
        ("bin/tollfree", PROGRAM, own_image()?),
        ("share/bash-completion/completions/tollfree", DATA, completions(Shell::Bash)),
        ("share/zsh/site-functions/_tollfree", DATA, completions(Shell::Zsh)),
        ("share/fish/vendor_completions.d/tollfree.fish", DATA, completions(Shell::Fish)),
    ];
    let mut files = Vec::from(table.map(|(path, mode, contents)| File { path: path.into(), mode, contents }));
    let mut parser = public_parser();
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
fn public_parser() -> Command {
    let whole = crate::Command::command();
    Command::new("tollfree")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
}

fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_parser(), "tollfree", &mut script);
    script
}

fn add_manuals(command: &Command, files: &mut Vec<File>) -> io::Result<()> {
    let page = Man::new(command.clone()).source(concat!("tollfree ", env!("CARGO_PKG_VERSION")));
    let mut contents = Vec::new();
    page.render(&mut contents)?;
    files.push(File { path: format!("share/man/man1/{}", page.get_filename()), mode: DATA, contents });
    command.get_subcommands().try_for_each(|command| add_manuals(command, files))
}
