//! Finding the `syscall` instructions of one object, and giving a jump to those that are wanted.

#![allow(unsafe_code)] // It changes code.

use core::ops::Range;
use core::slice;

use tollfree_shm::array::Array;
use tollfree_sys::arch::SIGNATURE;

use crate::arch::{self, SYSCALL_SIZE, Site, Stub};
use crate::text::{Jump, Text};
use crate::{Refusal, stubs};

/// Go's runtime and its package `syscall` come first, and with them every site that it needs. They have stayed below 1 MiB.
const GO_RUNTIME: usize = 3 << 19;

/// Instructions, of which some part may be known to be Go's.
#[derive(Clone)]
pub struct Code<'a> {
    /// The instructions.
    pub bytes: &'a [u8],
    /// That part. Its only sites are in short functions of assembly, which no jump enters from afar.
    pub go: Range<usize>,
}

impl<'a> Code<'a> {
    /// Go's other packages. They may fill a hundred megabytes and hardly ever hold a site, so they get no jumps.
    pub fn go_packages(&self) -> &'a [u8] {
        &self.bytes[self.skipped()]
    }

    fn skipped(&self) -> Range<usize> {
        self.go.end.min(self.go.start + GO_RUNTIME)..self.go.end
    }

    /// The parts before and after a range.
    fn around(&self, range: Range<usize>) -> [Range<usize>; 2] {
        [0..range.start, range.end..self.bytes.len()]
    }

    /// Its sites, in order. Unless some site is wanted, a site's number may be one of several.
    pub fn sites(&self, is_wanted: impl Fn(Option<u32>) -> bool) -> Result<Array<Site>, Refusal> {
        let (mut sites, mut outcome) = (Array::new(), Ok(()));
        for part in self.around(self.skipped()) {
            arch::syscall_bytes(&self.bytes[part.clone()], |at| {
                if self.bytes[part.start + at..].starts_with(SIGNATURE) {
                    outcome = Err(Refusal::Tollfree);
                } else if Site::at(self.bytes, part.start + at).is_some_and(|site| sites.push(site).is_err()) {
                    outcome = Err(Refusal::NoMemory);
                }
            });
        }
        outcome?;
        if sites.iter().any(|site| is_wanted(site.number())) {
            self.around(self.go.clone()).into_iter().for_each(|part| add_far_targets(self.bytes, part, &mut sites));
        }
        Ok(sites)
    }
}

/// Whether [Go's other packages](Code::go_packages) may make a call that is wanted.
pub fn hides_calls(packages: &[u8], is_wanted: impl Fn(Option<u32>) -> bool) -> bool {
    let mut is_any = false;
    let matters = |site: Site| is_wanted(site.number()) && !site.is_go_without_errors(packages);
    arch::syscall_bytes(packages, |at| is_any |= Site::at(packages, at).is_some_and(matters));
    is_any
}

/// Tells the sites of the jumps that come to them from afar, as from a function's cold part.
fn add_far_targets(code: &[u8], from: Range<usize>, sites: &mut [Site]) {
    // Most jumps land nowhere near a site. One bit for each block of code, modulo the filter's size, says so quickly.
    const BLOCK: usize = 64;
    let mut filter = [0u8; 4096];
    let bit = |place: usize| (place / BLOCK / 8 % 4096, 1 << (place / BLOCK % 8));
    for (index, mask) in sites.iter().map(Site::surroundings).flat_map(|it| [it.start, it.end - 1]).map(bit) {
        filter[index] |= mask;
    }
    arch::far_targets(&code[from.clone()], |target| {
        let target = target.wrapping_add(from.start);
        let (index, mask) = bit(target);
        if filter[index] & mask != 0 {
            let first = sites.partition_point(|site| site.surroundings().end <= target);
            let near = sites[first..].iter_mut().take_while(|site| site.surroundings().start <= target);
            near.for_each(|site| site.add_target(target));
        }
    });
}

/// The instructions that one jump will cover, without any padding, and where the site is. These are addresses.
struct Cover {
    moved: Range<usize>,
    site: usize,
}

/// The jumps that one object is about to get.
#[derive(Default)]
pub struct Hooks(Array<Cover>);

impl Hooks {
    /// Prepares a jump for each site in `code` that makes a call which is wanted, or one that is not known.
    pub fn add(&mut self, code: &Code<'_>, is_wanted: impl Fn(Option<u32>) -> bool) -> Result<(), Refusal> {
        let (sites, code) = (code.sites(&is_wanted)?, code.bytes);
        let (base, mut floor) = (code.as_ptr().addr(), 0);
        for site in sites.iter().filter(|site| is_wanted(site.number())) {
            let cover = site.cover(code, floor).ok_or(Refusal::NoRoom)?;
            floor = cover.end.max(site.at + SYSCALL_SIZE);
            let moved = base + cover.start..base + cover.start + Site::live_length(&code[cover]);
            self.0.push(Cover { moved, site: base + site.at }).map_err(|_| Refusal::NoMemory)?;
        }
        Ok(())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the stubs, which lead to `entry` and hold `note`, and writes the jumps. After a failure, some may stand.
    ///
    /// # Safety
    ///
    /// The code must still be mapped, no thread may be in it, and no reference may cover it. `entry` must serve a stub.
    pub unsafe fn write(&self, entry: usize, note: usize) -> Result<(), Refusal> {
        let sites = || self.0.iter().map(|cover| cover.site);
        let Some((first, last)) = sites().min().zip(sites().max()) else { return Ok(()) };
        let area = stubs::map(self.0.len(), first..last + 1)?;
        let (mut stubs, mut jumps) = (Array::new(), Array::new());
        stubs.reserve(self.0.len()).and(jumps.reserve(self.0.len())).map_err(|_| Refusal::NoMemory)?;
        for (index, Cover { moved, site }) in self.0.iter().enumerate() {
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
