//! What a unit's sandbox has to allow for the library to load and to promote.

use std::fs;
use std::path::Path;

use tollfree_startup::preload::{VARIABLE, entries, is_ours};

use super::unit::Unit;

/// A line for the drop-in, and a comment on why it is there.
pub(super) struct Need {
    pub why: &'static str,
    pub setting: String,
}

/// `library` and `rendezvous` are spelled for a unit's file. The folder is `None` if it is not to be used.
pub(super) fn needs(unit: &Unit, library: &str, rendezvous: Option<&str>) -> Vec<Need> {
    let mut needs = Vec::new();
    let mut need = |why, setting: String| needs.push(Need { why, setting });
    let lacking =
        ["AF_UNIX", "AF_NETLINK"].into_iter().filter(|family| !unit.allows("RestrictAddressFamilies", family));
    if let families @ [_, ..] = &lacking.collect::<Vec<_>>()[..] {
        let why = "The ends meet on a Unix socket, and check each other by netlink. The service can then list the host's sockets.";
        need(why, format!("RestrictAddressFamilies={}", families.join(" ")));
    }
    if unit.has("PrivateUsers") {
        need("Leave this out if every peer runs as root or as the service's user.", "PrivateUsers=no".into());
    }
    let depth = |key| {
        let folders = unit.words(key).into_iter().map(|path| path.trim_start_matches(['-', '+']).to_owned());
        folders.filter(|folder| Path::new(library).starts_with(folder)).map(|folder| folder.len()).max()
    };
    if depth("NoExecPaths") > depth("ExecPaths") {
        need("The loader has to map the library.", format!("ExecPaths=-{library}"));
    }
    let has_own_root = unit.has("RootDirectory") || unit.has("RootImage");
    if has_own_root {
        need("The library is outside the service's root.", format!("BindReadOnlyPaths=-{library}"));
        need("The library promotes nothing without /proc.", "MountAPIVFS=yes".into());
    }
    let is_apart = unit.has("PrivateNetwork") || unit.has("NetworkNamespacePath");
    let is_read_only = unit.values("ProtectSystem").last() == Some(&"strict") || unit.has("DynamicUser");
    if let Some(folder) =
        rendezvous.filter(|folder| is_apart || ((is_read_only || has_own_root) && Path::new(folder).exists()))
    {
        let why =
            "Peers in other network namespaces are met in this folder, which 'tollfree install --rendezvous' makes.";
        need(why, format!("{}=\"-{folder}\"", if has_own_root { "BindPaths" } else { "ReadWritePaths" }));
    }
    if !unit.allows("SystemCallFilter", "@system-service") {
        need(
            "The unit's own list lacks some of the library's system calls.",
            "SystemCallFilter=@system-service".into(),
        );
    }
    let is_denied = |calls: &&str| unit.last_word_on("SystemCallFilter", calls) == Some(false);
    if ["@ipc", "memfd_create"].iter().any(is_denied) {
        need("Rings are made by memfd_create, and a tap needs a pipe.", "SystemCallFilter=memfd_create pipe2".into());
    }
    needs
}

/// The libraries that the unit preloads itself, which the drop-in's variable would replace.
pub(super) fn other_preloads(unit: &Unit) -> Vec<String> {
    let words = unit.words("Environment");
    let list = words.iter().rev().find_map(|word| word.strip_prefix(VARIABLE)?.strip_prefix('=')).unwrap_or_default();
    entries(list.as_bytes())
        .filter(|entry| !is_ours(entry))
        .map(|entry| String::from_utf8_lossy(entry).into())
        .collect()
}

/// A file of variables that sets `LD_PRELOAD`, and so wins over any drop-in.
pub(super) fn overriding_file(unit: &Unit) -> Option<&str> {
    let sets_it = |line: &str| line.split_once('=').is_some_and(|(name, _)| name.trim() == VARIABLE);
    let mut files = unit.values("EnvironmentFile").into_iter().map(|path| path.trim_start_matches('-'));
    files.find(|path| fs::read_to_string(path).is_ok_and(|text| text.lines().any(sets_it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(service: &str) -> Vec<String> {
        let mut unit = Unit::default();
        unit.read(&format!("[Unit]\nPrivateUsers=yes\n[Service]\n{service}"));
        needs(&unit, "/opt/lib/t.so", Some("/nowhere")).into_iter().map(|need| need.setting).collect()
    }

    #[test]
    fn a_unit_that_allows_enough_is_not_loosened() {
        for service in [
            "",
            "PrivateUsers=yes\nPrivateUsers = No\n# PrivateNetwork=yes\nProtectSystem=strict",
            "RestrictAddressFamilies=AF_INET\r\nRestrictAddressFamilies=\r\n",
            "RestrictAddressFamilies=~AF_PACKET",
            "RestrictAddressFamilies=AF_UNIX \\\n; a remark\n  AF_NETLINK",
            "NoExecPaths=/\nExecPaths=/usr \"-/opt/lib\"",
            "NoExecPaths=/opt/li",
            "SystemCallFilter=@system-service\nSystemCallFilter=~ @privileged",
            "SystemCallFilter=~@mount",
        ] {
            assert_eq!(settings(service), [""; 0], "{service}");
        }
    }

    #[test]
    fn each_restriction_gets_its_line() {
        for (service, lines) in [
            ("RestrictAddressFamilies=AF_INET", &["RestrictAddressFamilies=AF_UNIX AF_NETLINK"][..]),
            ("RestrictAddressFamilies=~AF_NETLINK", &["RestrictAddressFamilies=AF_NETLINK"]),
            ("ExecPaths=/opt\nNoExecPaths=/opt/lib", &["ExecPaths=-/opt/lib/t.so"]),
            ("RootDirectory=/srv", &["BindReadOnlyPaths=-/opt/lib/t.so", "MountAPIVFS=yes"]),
            ("User=a\rPrivateUsers=yes\r", &["PrivateUsers=no"]),
            ("PrivateNetwork=on", &["ReadWritePaths=\"-/nowhere\""]),
            ("SystemCallFilter=@basic-io", &["SystemCallFilter=@system-service"]),
            ("SystemCallFilter=~@mount @ipc", &["SystemCallFilter=memfd_create pipe2"]),
            (
                "SystemCallFilter=@system-service\nSystemCallFilter=~memfd_create:EPERM",
                &["SystemCallFilter=memfd_create pipe2"],
            ),
        ] {
            assert_eq!(settings(service), lines, "{service}");
        }
    }
}
