//! `install --rendezvous`: the default rendezvous folder, now and after each boot.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tollfree_socket::settings::Rendezvous;

use super::files::{Contents, File};

/// The line that has systemd-tmpfiles make the folder at boot, and remove what killed processes have left in it.
pub(super) fn tmpfiles_entry() -> File {
    let line = format!("d {} 1777 - - 1m\n", Rendezvous::USUAL);
    File { path: "lib/tmpfiles.d/tollfree.conf".into(), contents: Contents::Regular(0o644, line.into()) }
}

/// Makes the folder, or mends the mode of the one that is there.
pub(super) fn make(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ if !fs::symlink_metadata(folder)?.is_dir() => Err(io::Error::other("a file or a link has that name")),
        _ => fs::set_permissions(folder, Permissions::from_mode(0o1777)),
    }
}
