//! `tollfree install`: puts the command and what goes with it under a prefix.
//!
//! Every file is written beside its place before the first is renamed into it. So a full disk or a read-only folder
//! leaves the earlier installation whole, and no process sees a file that it has mapped change.

mod files;
mod rendezvous;

use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{self, Component, Path, PathBuf};
use std::{env, fs};

use clap::{Args, Command, ValueHint};
use rustix::fs::Mode;
use tempfile::TempPath;
use tollfree_socket::settings::Rendezvous;

use self::files::{Contents, File};
use crate::delivery;
use crate::failure::{self, Failure};

/// What follows `tollfree install`.
#[derive(Args)]
pub struct Options {
    /// The folder that holds bin, include, lib and share
    #[arg(long, value_name = "DIR", default_value = "/usr/local", value_hint = ValueHint::DirPath)]
    prefix: PathBuf,

    /// Also make /run/tollfree, where programs in different network namespaces meet, now and at each boot
    #[arg(long)]
    rendezvous: bool,
}

/// Installs every file, and prints its path. The manual pages and completions describe `parser`.
pub fn install(options: &Options, parser: &Command) -> Result<(), Failure> {
    let prefix = absolute(&options.prefix)?;
    let stage = env::var_os("DESTDIR").filter(|stage| !stage.is_empty());
    let root = match &stage {
        Some(stage) => under(&absolute(stage.as_ref())?, &prefix)?,
        None => prefix,
    };
    let mut files = files::all(parser).map_err(Failure::own)?;
    files.extend(options.rendezvous.then(rendezvous::tmpfiles_entry));

    // Services load the library as other users, whatever the installer's own mask is.
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    let mut drafts = Vec::new();
    for file in &files {
        let path = root.join(&file.path);
        drafts.push((draft(&path, file).map_err(|error| cannot_install(&path, &error))?, path));
    }
    // A staged tree is for a package, whose machine makes the folder from the entry.
    if options.rendezvous && stage.is_none() {
        let folder = Path::new(Rendezvous::USUAL);
        rendezvous::make(folder)
            .map_err(|error| Failure::own(format_args!("cannot make {}: {error}", folder.display())))?;
    }
    for (draft, path) in drafts {
        draft.persist(&path).map_err(|refusal| cannot_install(&path, &refusal.error))?;
        // A reader that has gone must not leave the installation half done.
        let _ = io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat());
    }

    let library = root.join(files::LIBRARY);
    if stage.is_none()
        && let Err(error) = delivery::fit_for_everyone(&library)
    {
        failure::warn(format_args!("services cannot use {}: {error}", library.display()));
    }
    Ok(())
}

fn absolute(folder: &Path) -> Result<PathBuf, Failure> {
    // Shells leave the tilde of `--prefix=~/.local` alone, and a folder named `~` is dangerous to remove.
    if folder.as_os_str().as_bytes().starts_with(b"~") {
        return Err(Failure::own(format_args!("the shell did not expand '{}': write $HOME for ~", folder.display())));
    }
    path::absolute(folder).map_err(|error| cannot_install(folder, &error))
}

fn under(stage: &Path, prefix: &Path) -> Result<PathBuf, Failure> {
    if prefix.components().any(|step| step == Component::ParentDir) {
        return Err(Failure::own(format_args!(
            "'{}' could lead out of DESTDIR: write it without ..",
            prefix.display()
        )));
    }
    Ok(stage.components().chain(prefix.components().skip(1)).collect())
}

fn draft(path: &Path, file: &File) -> io::Result<TempPath> {
    if fs::symlink_metadata(path).is_ok_and(|entry| entry.is_dir()) {
        return Err(io::Error::other("a folder has that name"));
    }
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    match &file.contents {
        Contents::Regular(mode, bytes) => {
            let draft = delivery::draft(path, bytes, *mode)?;
            // Nothing checks the library before a service loads it, so a crash must not leave it cut short.
            draft.as_file().sync_all()?;
            Ok(draft.into_temp_path())
        }
        Contents::Link(target) => {
            Ok(tempfile::Builder::new().make_in(folder, |link| symlink(target, link))?.into_temp_path())
        }
    }
}

fn cannot_install(path: &Path, error: &io::Error) -> Failure {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => "\nRun this as root, or choose a folder of your own with --prefix.",
        _ => "",
    };
    Failure::own(format_args!("cannot install {}: {error}{fix}", path.display()))
}
