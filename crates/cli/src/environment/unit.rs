//! A service's settings, read from its files as systemd reads them. No manager has to be running.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs, iter, mem};

use crate::text::printable;

/// Where the system's manager looks, the place that wins first. `SYSTEMD_UNIT_PATH` goes before them, or replaces them.
const SEARCH_PATH: [&str; 11] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
];
/// The drop-in that is being written, whose old contents must not count.
const OWN_DROP_IN: &str = "tollfree.conf";

/// The assignments of a unit's `[Service]` section, in the order in which they take effect.
#[derive(Default)]
pub(super) struct Unit {
    pub name: String,
    settings: Vec<(String, String)>,
}

impl Unit {
    pub fn load(given: &str) -> Result<Self, String> {
        let given = given.trim();
        let name = if given.ends_with(".service") { given.to_owned() } else { format!("{given}.service") };
        let folders = search_path();
        let find = |name: &String| folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
        let file = iter::once(name.clone())
            .chain(template(&name))
            .find_map(|name| find(&name))
            .filter(|_| !name.contains('/'));
        let file = file.ok_or_else(|| {
            format!("there is no unit '{}': write a name from 'systemctl list-unit-files'", printable(&name))
        })?;
        let file = fs::canonicalize(&file).unwrap_or(file);
        // An empty file masks a unit, as a link to /dev/null does.
        if fs::metadata(&file).is_ok_and(|status| status.len() == 0) {
            return Err(format!("the unit '{}' is masked", printable(&name)));
        }
        // An alias is a link to the unit's own name, and the drop-ins of both apply.
        let names = [name.clone(), file.file_name().unwrap_or_default().to_string_lossy().into_owned()];
        let mut unit = Self { name, settings: Vec::new() };
        for path in iter::once(file).chain(drop_ins(&folders, &names)) {
            let unreadable = |error| format!("cannot read '{}': {error}", printable(&path.to_string_lossy()));
            unit.read(&String::from_utf8_lossy(&fs::read(&path).map_err(unreadable)?));
        }
        Ok(unit)
    }

    pub fn read(&mut self, text: &str) {
        let (mut is_service, mut joined) = (false, String::new());
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).map(str::trim);
        for line in lines.filter(|line| !line.starts_with(['#', ';'])).chain([""]) {
            if let Some(start) = line.strip_suffix('\\') {
                joined.extend([start, " "]);
                continue;
            }
            let line = mem::take(&mut joined) + line;
            if line.starts_with('[') {
                is_service = line == "[Service]";
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_service) {
                self.settings.push((key.trim().into(), value.trim().into()));
            }
        }
    }

    /// A setting's values since the last empty one, which resets it.
    pub fn values(&self, key: &str) -> Vec<&str> {
        let all = Vec::from_iter(self.settings.iter().filter(|(name, _)| name == key).map(|(_, value)| value.as_str()));
        all.rsplit(|value| value.is_empty()).next().unwrap_or_default().to_vec()
    }

    /// The words of all those values, without their quotes.
    pub fn words(&self, key: &str) -> Vec<String> {
        let split = |value: &str| {
            let (mut words, mut quote) = (vec![String::new()], None);
            for letter in value.chars() {
                match (quote, letter) {
                    (None, '"' | '\'') => quote = Some(letter),
                    (None, ' ' | '\t') => words.push(String::new()),
                    _ if quote == Some(letter) => quote = None,
                    _ => words.last_mut().into_iter().for_each(|word| word.push(letter)),
                }
            }
            words
        };
        self.values(key).into_iter().flat_map(split).filter(|word| !word.is_empty()).collect()
    }

    /// Whether a setting is there, and is not a boolean's "no".
    pub fn has(&self, key: &str) -> bool {
        let is_no = |value: &str| ["0", "no", "n", "false", "f", "off"].iter().any(|no| no.eq_ignore_ascii_case(value));
        self.values(key).last().is_some_and(|value| !is_no(value))
    }

    /// Whether a list that may be inverted with `~` lets a word through. Its first value decides for words that none names.
    pub fn allows(&self, key: &str, word: &str) -> bool {
        self.last_word_on(key, word)
            .unwrap_or_else(|| self.values(key).first().is_none_or(|value| value.starts_with('~')))
    }

    /// Whether the last value of such a list that names a word lets it through.
    pub fn last_word_on(&self, key: &str, word: &str) -> Option<bool> {
        // A denied system call may be followed by its error, as in `memfd_create:EPERM`.
        let is_word = |listed: &str| listed.trim_matches('"').split(':').next() == Some(word);
        let names = |value: &&str| value.trim_start_matches('~').split_whitespace().any(is_word);
        self.values(key).into_iter().rfind(names).map(|value| !value.starts_with('~'))
    }
}

fn search_path() -> Vec<PathBuf> {
    let chosen = env::var_os("SYSTEMD_UNIT_PATH").unwrap_or_default();
    let mut folders = Vec::from_iter(env::split_paths(&chosen));
    if folders.pop_if(|last| last.as_os_str().is_empty()).is_some() {
        folders.extend(SEARCH_PATH.map(PathBuf::from));
    }
    folders
}

fn template(name: &str) -> Option<String> {
    name.split_once('@').map(|(prefix, _)| format!("{prefix}@.service"))
}

/// The drop-ins apply in the order of their names. Of two with one name, the more specific hides the other.
fn drop_ins(folders: &[PathBuf], names: &[String]) -> impl Iterator<Item = PathBuf> + use<> {
    let wider = |name: &String| {
        let prefixes = name.rmatch_indices('-').map(|(at, _)| format!("{}.service", &name[..=at]));
        Vec::from_iter(iter::once(name.clone()).chain(template(name)).chain(prefixes))
    };
    let owners = Vec::from_iter(names.iter().flat_map(wider));
    let own = folders.iter().flat_map(|folder| owners.iter().map(move |owner| folder.join(format!("{owner}.d"))));
    let mut files = BTreeMap::new();
    for folder in own.chain(folders.iter().map(|folder| folder.join("service.d"))) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            files.entry(entry.file_name()).or_insert(entry.path());
        }
    }
    files.into_values().filter(|path| path.extension().is_some_and(|it| it == "conf") && !path.ends_with(OWN_DROP_IN))
}
