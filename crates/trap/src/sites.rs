//! Finding the `syscall` instructions of one object, and giving a jump to those that are wanted.

#![allow(unsafe_code)] // It changes code.

use core::ops::Range;
use core::slice;

use tollfree_shm::array::Array;
use tollfree_startup::SIGNATURE;
use tollfree_sys::arch::{CRATE_SIGNATURE, OWN_CALL};

use crate::arch::{self, SYSCALL_SIZE, Site, Stub};
use crate::layout::Span;
use crate::text::{Jump, Text};
use crate::{Refusal, stubs};

/// Reads the bytes at an address of a file's, and returns how many there were.
pub type Reader<'a> = &'a dyn Fn(usize, &mut [u8]) -> usize;

/// Instructions, and what their file says of them.
pub struct Code<'a> {
    bytes: &'a [u8],
    address: usize,
    constants: Reader<'a>,
    /// The part that is known to be Go's. Its only sites are in short functions of assembly, which no jump enters from afar.
    go: Range<usize>,
    packages: Range<usize>,
}

impl<'a> Code<'a> {
    /// The instructions of a span. `constants` gives the tables that they jump through.
    pub fn new(bytes: &'a [u8], span: &Span, constants: Reader<'a>) -> Self {
        // Go's runtime comes before its package `syscall`, whose few functions of assembly lie together.
        const STEP: usize = 64 << 10;
        let has_package = |start: &usize| {
            let (part, mut is_there) = (&bytes[*start..span.go.end.min(start + STEP + 1)], false);
            arch::syscall_bytes(part, |at| is_there |= Site::is_like_gos_package(bytes, start + at));
            is_there
        };
        let after_package = (0..span.go.end).step_by(STEP).find(has_package).map(|start| start + STEP + 4096);
        let packages = after_package.unwrap_or(usize::MAX).clamp(span.go.start, span.go.end)..span.go.end;
        Self { bytes, address: span.address, constants, go: span.go.clone(), packages }
    }

    /// Go's other packages. They may fill a hundred megabytes and hardly ever hold a site, so they get no jumps.
    pub fn go_packages(&self) -> &'a [u8] {
        &self.bytes[self.packages.clone()]
    }

    /// The parts before and after a range.
    fn around(&self, range: &Range<usize>) -> [Range<usize>; 2] {
        [0..range.start, range.end..self.bytes.len()]
    }

    /// Its sites, in order. Unless some site is wanted, a site's number may be one of several.
    pub fn sites(&self, is_wanted: impl Fn(Option<u32>) -> bool) -> Result<Array<Site>, Refusal> {
        self.search(is_wanted, &mut false)
    }

    /// Like [`sites`](Self::sites). It sets `links_crate` if the code links tollfree's crates.
    fn search(&self, is_wanted: impl Fn(Option<u32>) -> bool, links_crate: &mut bool) -> Result<Array<Site>, Refusal> {
        let (mut sites, mut outcome) = (Array::new(), Ok(()));
        for part in self.around(&self.packages) {
            let takes_storage = arch::syscall_bytes(&self.bytes[part.clone()], |at| {
                let rest = &self.bytes[part.start + at..];
                if rest.starts_with(SIGNATURE) || (cfg!(freestanding) && rest.starts_with(CRATE_SIGNATURE)) {
                    outcome = Err(Refusal::Tollfree);
                } else if rest.starts_with(CRATE_SIGNATURE) {
                    *links_crate = true;
                } else if !rest.get(SYSCALL_SIZE..).is_some_and(|next| next.starts_with(&OWN_CALL))
                    && Site::at(self.bytes, part.start + at).is_some_and(|site| sites.push(site).is_err())
                {
                    outcome = Err(Refusal::NoMemory);
                }
            });
            outcome = outcome.and(if takes_storage { Err(Refusal::UnknownCode) } else { Ok(()) });
        }
        outcome?;
        if sites.iter().any(|site| is_wanted(site.number())) {
            self.around(&self.go).into_iter().for_each(|part| self.add_targets(part, &mut sites));
        }
        Ok(sites)
    }

    /// Tells the sites of the jumps that come to them from afar, as from a function's cold part, or through a table.
    fn add_targets(&self, from: Range<usize>, sites: &mut [Site]) {
        // Most jumps land nowhere near a site. One bit for each block of code, modulo the filter's size, says so quickly.
        const BLOCK: usize = 64;
        let mut filter = [0u8; 4096];
        let bit = |place: usize| (place / BLOCK / 8 % 4096, 1 << (place / BLOCK % 8));
        for (index, mask) in sites.iter().map(Site::surroundings).flat_map(|it| [it.start, it.end - 1]).map(bit) {
            filter[index] |= mask;
        }
        let add = |sites: &mut [Site], target: usize| {
            let (index, mask) = bit(target);
            if filter[index] & mask != 0 {
                let first = sites.partition_point(|site| site.surroundings().end <= target);
                let near = sites[first..].iter_mut().take_while(|site| site.surroundings().start <= target);
                near.for_each(|site| site.add_target(target));
            }
        };
        arch::far_targets(&self.bytes[from.clone()], |target| add(sites, target.wrapping_add(from.start)));
        arch::indirect_jumps(&self.bytes[from.clone()], |at| {
            let at = from.start + at;
            let nearest = sites.get(sites.partition_point(|site| site.at + arch::REACH < at));
            if nearest.is_some_and(|site| site.at < at + arch::REACH) {
                arch::table_targets((self.bytes, self.address), at, self.constants, |target| add(sites, target));
            }
        });
    }
}

/// Whether [Go's other packages](Code::go_packages) may make a call that is wanted.
pub fn hides_calls(packages: &[u8], is_wanted: impl Fn(Option<u32>) -> bool) -> bool {
    let mut is_any = false;
    let matters = |site: Site| is_wanted(site.number()) && !site.is_go_without_errors(packages);
    arch::syscall_bytes(packages, |at| is_any |= Site::at(packages, at).is_some_and(matters));
    is_any
}

/// The instructions that one jump will cover, without any padding, and where the site is. These are addresses.
struct Cover {
    moved: Range<usize>,
    site: usize,
}

/// The jumps that one object is about to get.
#[derive(Default)]
pub struct Hooks {
    covers: Array<Cover>,
    links_crate: bool,
}

impl Hooks {
    /// Prepares a jump for each site in `code` that makes a call which is wanted, or one that is not known.
    pub fn add(&mut self, code: &Code<'_>, is_wanted: impl Fn(Option<u32>) -> bool) -> Result<(), Refusal> {
        let (sites, code) = (code.search(&is_wanted, &mut self.links_crate)?, code.bytes);
        let (base, mut floor) = (code.as_ptr().addr(), 0);
        for site in sites.iter().filter(|site| is_wanted(site.number())) {
            let cover = site.cover(code, floor).ok_or(Refusal::NoRoom)?;
            floor = cover.end.max(site.at + SYSCALL_SIZE);
            let moved = base + cover.start..base + cover.start + Site::live_length(&code[cover]);
            self.covers.push(Cover { moved, site: base + site.at }).map_err(|_| Refusal::NoMemory)?;
        }
        Ok(())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.covers.is_empty()
    }

    /// Whether the object links tollfree's crates, whose rustix calls cannot be told from the program's.
    pub fn links_crate(&self) -> bool {
        self.links_crate
    }

    /// Makes the stubs, which lead to `entry` and hold `note`, and writes the jumps. After a failure, some may stand.
    ///
    /// # Safety
    ///
    /// The code must still be mapped, no thread may be in it, and no reference may cover it. `entry` must serve a stub.
    pub unsafe fn write(&self, entry: usize, note: usize) -> Result<(), Refusal> {
        let sites = || self.covers.iter().map(|cover| cover.site);
        let Some((first, last)) = sites().min().zip(sites().max()) else { return Ok(()) };
        let area = stubs::map(self.covers.len(), first..last + 1)?;
        let (mut stubs, mut jumps) = (Array::new(), Array::new());
        stubs.reserve(self.covers.len()).and(jumps.reserve(self.covers.len())).map_err(|_| Refusal::NoMemory)?;
        for (index, Cover { moved, site }) in self.covers.iter().enumerate() {
            // SAFETY: `add` was given these bytes, and the caller answers that they are still there.
            let code = unsafe { slice::from_raw_parts(moved.start as *const u8, moved.len()) };
            let address = area + index * size_of::<Stub>();
            let _ = stubs.push(Stub::new(code, site - moved.start, address, entry, note)?);
            let _ = jumps.push(Jump { address: moved.start, code: arch::jump(moved.start, address)? });
        }
        let mut text = Text::open();
        // SAFETY: nothing leads to the stubs until the jumps do, and the caller answers for those.
        unsafe { text.write(area, Stub::as_bytes(&stubs)).and_then(|()| text.write_jumps(&mut jumps)) }
    }
}
