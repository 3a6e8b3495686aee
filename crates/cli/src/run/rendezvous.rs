//! The rendezvous folder, as `run` and `doctor` check it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path;

use tollfree_socket::rendezvous::folder::{Folder, Unusable};
use tollfree_socket::settings::Rendezvous;

use crate::text::printable;

/// Reads the value of `--rendezvous`. A relative path is made absolute, since the program may change its directory.
pub fn parse(value: OsString) -> Result<OsString, String> {
    if Rendezvous::parse(value.as_bytes()) == Ok(Rendezvous::Off) {
        return Ok("off".into());
    }
    // Shells leave the tilde of `--rendezvous=~/meet` alone.
    if value.as_bytes().starts_with(b"~") {
        return Err("the shell did not expand the ~: write $HOME for it".into());
    }
    let path = path::absolute(&value).map_err(|error| format!("{error}: write a folder's path, or off"))?;
    Rendezvous::parse(path.as_os_str().as_bytes()).map_err(|problem| problem.to_string())?;
    Ok(path.into())
}

/// Opens the chosen folder. It is no error if there is none, unless one was named. An error is a whole sentence.
pub fn open(choice: Rendezvous<'_>) -> Result<Option<Folder>, String> {
    let Some(path) = choice.path() else { return Ok(None) };
    match Folder::open(path) {
        Ok(folder) => Ok(Some(folder)),
        Err(Unusable::Missing) if choice == Rendezvous::Default => Ok(None),
        Err(unusable) => {
            let path = printable(&OsStr::from_bytes(path).to_string_lossy());
            Err(format!("cannot use '{path}' as the rendezvous folder: {unusable}"))
        }
    }
}
