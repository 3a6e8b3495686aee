//! Each service's counters, kept in a file between runs so that they never fall when its processes end.
//!
//! The file also has the last reading of each page. A run adds to a service's counter what each of its pages has gained.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, flock};
use rustix::process::geteuid;

use super::prometheus::Series;
use crate::text::printable;

/// What the file starts with, which includes the version of its layout.
const MAGIC: &str = "tollfree-sums 1\n";
/// A service that has had no process for this long is forgotten.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// Values by metric, and then by labels.
type Values = BTreeMap<String, BTreeMap<String, u64>>;
/// Each service's counters, with the time at which it last had a process.
type Services = BTreeMap<String, (u64, Values)>;
type Readings = BTreeMap<String, Values>;

pub struct Ledger {
    file: File,
    path: PathBuf,
    now: u64,
    services: Services,
    last: Readings,
    current: Readings,
}

impl Ledger {
    /// Opens and locks the file, which is made if need be.
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        // Anybody could take a name in /dev/shm first, and so deny root its metrics.
        let folder = if geteuid().is_root() { "/run" } else { "/dev/shm" };
        let usual = || Path::new(folder).join(format!("tollfree-sums-{}", geteuid().as_raw()));
        let path = path.map_or_else(usual, Path::to_owned);
        let (file, contents) = read(&path).map_err(|error| complaint(&path, &error))?;
        // A run that was killed while it wrote costs one reset of the counters.
        let (services, last) = serde_json::from_str(&contents).unwrap_or_default();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Self { file, path, now, services, last, current: Readings::new() })
    }

    /// Takes in the counters of one page, which is known by its inode and by when its process started.
    pub fn enter(&mut self, service: &str, page: (u64, u64), counters: impl IntoIterator<Item = (Series, u64)>) {
        let key = format!("{}-{}", page.0, page.1);
        let mut reading = self.last.remove(&key).unwrap_or_default();
        let (seen, sums) = self.services.entry(service.into()).or_default();
        for ((metric, labels), value) in counters {
            let last = reading.entry(metric.into()).or_default().entry(labels.clone()).or_default();
            let sum = sums.entry(metric.into()).or_default().entry(labels).or_default();
            (*sum, *last) = (sum.saturating_add(value.saturating_sub(*last)), value.max(*last));
        }
        *seen = self.now;
        self.current.insert(key, reading);
    }

    /// Writes the file, and then shows `visit` the service, metric, labels and value of each counter.
    pub fn save(mut self, mut visit: impl FnMut(&str, &str, &str, u64)) -> io::Result<()> {
        self.services.retain(|_, (seen, _)| self.now.saturating_sub(*seen) < KEPT_FOR.as_secs());
        let contents = MAGIC.to_owned() + &serde_json::to_string(&(&self.services, &self.current))?;
        let written =
            self.file.write_all_at(contents.as_bytes(), 0).and_then(|()| self.file.set_len(contents.len() as u64));
        written.map_err(|error| complaint(&self.path, &error))?;
        for (service, (_, metrics)) in &self.services {
            for (metric, series) in metrics {
                series.iter().for_each(|(labels, &value)| visit(service, metric, labels, value));
            }
        }
        Ok(())
    }
}

/// Other users can write to /dev/shm, and a mistaken `--state` must not cost anybody a file.
fn read(path: &Path) -> io::Result<(File, String)> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let (mut file, mut contents) = (options.open(path)?, String::new());
    let status = file.metadata()?;
    if !status.is_file() || status.uid() != geteuid().as_raw() || status.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is not a regular file of yours that only you can write"));
    }
    flock(&file, FlockOperation::LockExclusive)?;
    file.read_to_string(&mut contents)?;
    match contents.strip_prefix(MAGIC) {
        None if !contents.is_empty() => Err(io::Error::other("it holds something else")),
        rest => Ok((file, rest.unwrap_or_default().into())),
    }
}

fn complaint(path: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot keep the sums in '{}': {error}; name another file with --state",
        printable(&path.to_string_lossy())
    ))
}
