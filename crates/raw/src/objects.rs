//! Patching the `syscall` instructions of each loaded ELF file, and recording whether any could not be patched.

use core::ffi::{CStr, c_int};
use core::mem::ManuallyDrop;
use core::ops::Range;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use libc::Elf64_Phdr;
use tollfree_observe::{Reason, Unpatched};
use tollfree_process::{lifecycle, signals, start};
use tollfree_startup::elf::Elf;
use tollfree_startup::file::File;
use tollfree_startup::program::own_file_is;
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;
use tollfree_sys::page_size;
use tollfree_trap::layout::{self, Span};
use tollfree_trap::sites::{self, Code, Hooks};
use tollfree_trap::{Refusal, stubs};

use crate::arch::{self, Frame};
use crate::dispatch::{self, GO, LINKS_CRATE, withdraw};
use crate::signals::{HAS_GO, deliver_held, intercept};

/// Some site has no jump. Relaxed: a promotion that races with this is ended by the `stop` that follows.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);
/// The start and the size of Go's packages, until they have been searched. The size publishes the start.
static UNSEARCHED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Which calls of an object's are to be seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Calls {
    /// All that the front end serves.
    All,
    /// Only `mmap`. glibc's loader reads only its own files, and makes its calls before a thread has storage.
    Mappings,
}

impl Calls {
    /// Whether a site with this number, or with an unknown one, needs a jump.
    pub fn include(self, number: Option<u32>) -> bool {
        match (self, number.map(i64::from)) {
            (Self::Mappings, number) => number == Some(libc::SYS_mmap),
            // Beside glibc, only its loader brings code.
            (Self::All, Some(libc::SYS_mmap)) => cfg!(freestanding),
            (Self::All, number) => number.is_none_or(dispatch::is_wanted),
        }
    }
}

/// The jumps that one object is about to get.
#[derive(Default)]
pub struct Found {
    hooks: Hooks,
    is_go: bool,
    packages: Range<usize>,
}

impl Found {
    /// Adds those of one segment. `bytes` gives a span's instructions.
    pub fn add<'a>(
        &mut self,
        file: Option<(&File, &Elf<'_>)>,
        segment: &Elf64_Phdr,
        calls: Calls,
        bytes: impl Fn(&Span) -> Option<&'a [u8]>,
    ) -> Result<(), Refusal> {
        self.is_go |= file.is_some_and(|(_, elf)| elf.is_go());
        let mut outcome = Ok(());
        let mut add = |span: Span| {
            let constants =
                |address, buffer: &mut [u8]| file.map_or(0, |(_, elf)| elf.read_address(address as u64, buffer));
            let Some(code) = bytes(&span).map(|bytes| Code::new(bytes, &span, &constants)) else { return };
            outcome = outcome.and_then(|()| self.hooks.add(&code, |number| calls.include(number)));
            if !code.go_packages().is_empty() {
                self.packages =
                    code.go_packages().as_ptr_range().start.addr()..code.go_packages().as_ptr_range().end.addr();
            }
        };
        if !file.is_some_and(|(file, elf)| layout::for_each_span(file, elf, segment, &mut add)) {
            add(Span::of_segment(segment).ok_or(Refusal::UnknownCode)?);
        }
        outcome
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.hooks.is_empty()
    }

    /// Whether some site that matters would get no jump.
    ///
    /// # Safety
    ///
    /// The code must still be mapped.
    pub unsafe fn hides_calls(&self) -> bool {
        // SAFETY: the caller answers for it.
        unsafe { hides_calls(self.packages.start, self.packages.len()) }
    }

    /// Writes them.
    ///
    /// # Safety
    ///
    /// The code must be mapped to run, and no thread may be in it.
    pub unsafe fn write(self) -> Result<(), Refusal> {
        unsafe extern "C" fn dispatch(frame: &mut Frame) {
            // SAFETY: only the entry calls this.
            unsafe { dispatch::dispatch(frame, map_code) }
        }
        // SAFETY: the caller answers for the code. Go's is never unmapped.
        unsafe {
            if !self.packages.is_empty() {
                // A second Go runtime is rare, and is searched at once.
                if UNSEARCHED[0].compare_exchange(0, self.packages.start, Relaxed, Relaxed).is_ok() {
                    // Release: pairs with `sees_every_call`.
                    UNSEARCHED[1].store(self.packages.len(), Release);
                } else if self.hides_calls() {
                    return Err(Refusal::UnknownCode);
                }
            }
            if !self.is_empty() {
                HAS_GO.fetch_or(self.is_go, Relaxed);
                signals::intercept(intercept);
            }
            let note = if self.is_go { GO } else { 0 } | if self.hooks.links_crate() { LINKS_CRATE } else { 0 };
            self.hooks.write(arch::entry(dispatch, deliver_held), note)
        }
    }
}

/// # Safety
///
/// That many bytes must be readable there.
unsafe fn hides_calls(start: usize, size: usize) -> bool {
    // SAFETY: the caller answers for it.
    size > 0 && sites::hides_calls(unsafe { slice::from_raw_parts(start as _, size) }, |it| Calls::All.include(it))
}

/// An object that has been mapped whole.
pub struct Loaded<'a> {
    /// Its file, or nothing for the program's.
    pub path: &'a CStr,
    /// What was added to the addresses in that file.
    pub base: usize,
    /// Its program headers.
    pub segments: &'a [Elf64_Phdr],
}

impl Loaded<'_> {
    /// Whether anything in its executable segments looks like a site for these calls.
    ///
    /// # Safety
    ///
    /// It must be mapped as it says.
    pub unsafe fn may_make(&self, calls: Calls) -> bool {
        self.code().any(|segment| {
            // SAFETY: the caller answers for it.
            let bytes = unsafe { self.bytes(segment.p_vaddr as usize, segment.p_filesz as usize) };
            sites::hides_calls(bytes, |number| calls.include(number))
        })
    }

    /// Finds its sites.
    ///
    /// # Safety
    ///
    /// It must be mapped as it says.
    pub unsafe fn find(&self, calls: Calls) -> Result<Found, Refusal> {
        let file = File::open(libc::AT_FDCWD, if self.path.is_empty() { c"/proc/self/exe" } else { self.path }).ok();
        let (elf, mut found) = (file.as_ref().and_then(|file| Elf::read(file).ok()), Found::default());
        let outcome = self.code().try_for_each(|segment| {
            // The path may have been given to another file since, or be that of a loader which was run as the program.
            let extent = |it: &Elf64_Phdr| (it.p_vaddr, it.p_offset, it.p_filesz);
            let mut is_same = false;
            elf.as_ref().map(|elf| elf.for_each_segment(|other| is_same |= extent(&other) == extent(segment)));
            let source = file.as_ref().zip(elf.as_ref()).filter(|_| is_same);
            // SAFETY: a span lies within its segment, and the caller answers for that.
            found.add(source, segment, calls, |span| Some(unsafe { self.bytes(span.address, span.size) }))
        });
        file.into_iter().for_each(File::close_unless_locked);
        outcome.map(|()| found)
    }

    fn code(&self) -> impl Iterator<Item = &Elf64_Phdr> {
        self.segments.iter().filter(|segment| layout::is_code(segment))
    }

    /// # Safety
    ///
    /// One of its segments must hold these bytes, and be mapped.
    unsafe fn bytes(&self, address: usize, size: usize) -> &[u8] {
        // SAFETY: the caller answers for it.
        unsafe { slice::from_raw_parts(self.base.wrapping_add(address) as _, size) }
    }
}

/// Serves an `mmap` of code. A loader is bringing a library, of which no thread has run anything yet.
///
/// # Safety
///
/// These must be the arguments of a call that the program has just made.
unsafe fn map_code(arguments: [usize; 6]) -> Option<tollfree_sys::Result<usize>> {
    let [_, size, access, flags, fd, offset] = arguments;
    let is_library =
        flags as c_int & (libc::MAP_ANONYMOUS | libc::MAP_SHARED) == 0 && access as c_int & libc::PROT_READ != 0;
    if !is_library || !tollfree_process::platform::is_active() {
        return None;
    }
    // SAFETY: the caller answers for the call. The descriptor is the program's, and is only read. Each span that is searched
    // lies within both the file and the new mapping.
    unsafe {
        let start = match syscall(libc::SYS_mmap, arguments) {
            Ok(start) => start,
            failure => return Some(failure),
        };
        let (file, mut found) = (ManuallyDrop::new(File::from(Owned::from_raw(fd as c_int))), Found::default());
        let mapped = offset..(offset + size.next_multiple_of(page_size())).min(file.size().unwrap_or(0) as usize);
        let bytes = |span: &Span| {
            let is_mapped = mapped.start <= span.offset && span.size <= mapped.end.saturating_sub(span.offset);
            is_mapped.then(|| slice::from_raw_parts((start + span.offset - offset) as *const u8, span.size))
        };
        let mut outcome = Ok(());
        if let Ok(elf) = Elf::read(&file) {
            // A program that maps another is an emulator, as Valgrind is, and its guest must stay as it is.
            if cfg!(freestanding) && elf.is_program() && own_file_is(|own| own.is_program()) {
                leave_to_kernel(Unpatched::UnknownCode);
                return Some(Ok(start));
            }
            let _ = elf.for_each_segment(|segment| {
                if layout::is_code(&segment) && segment.p_offset as usize / page_size() == offset / page_size() {
                    outcome = outcome.and_then(|()| found.add(Some((&file, &elf)), &segment, Calls::All, bytes));
                }
            });
        }
        stubs::forget(start..start + size);
        match outcome.and_then(|()| found.write()) {
            Ok(()) => {}
            // Beside the image, the library would take the same sockets.
            Err(Refusal::Tollfree) => _ = cfg!(freestanding).then(|| withdraw(Reason::Unpatched)),
            Err(refusal) => leave_to_kernel(refusal.into()),
        }
        Some(Ok(start))
    }
}

/// Beside glibc the jumps stay in use, since Go's children must still be looked at.
fn leave_to_kernel(why: Unpatched) {
    refuse(why);
    if cfg!(freestanding) {
        let _ = withdraw(Reason::Unpatched);
    }
}

/// Promotes nothing from now on, because some code could not be patched.
pub fn refuse(why: Unpatched) {
    if !IS_REFUSED.swap(true, Relaxed) {
        start::show_unpatched(why);
    }
    let _ = lifecycle::stop(Reason::Unpatched);
}

/// Leaves a program that has not started yet to the kernel, although some of its sites may have their jumps.
pub fn give_up(why: Option<Unpatched>) {
    why.into_iter().for_each(refuse);
    IS_REFUSED.store(true, Relaxed);
    arch::decline_all();
}

/// Whether every site that matters has its jump. Go's packages are searched now, which spares each program that never
/// has a busy connection.
pub fn sees_every_call() -> bool {
    // Acquire: pairs with `Found::write`.
    let size = UNSEARCHED[1].load(Acquire);
    // SAFETY: they are Go's, which is never unmapped.
    if unsafe { hides_calls(UNSEARCHED[0].load(Relaxed), size) } {
        refuse(Unpatched::UnknownCode);
    }
    if size != 0 {
        // Release: another thread that sees this, above, sees the refusal too.
        UNSEARCHED[1].store(0, Release);
    }
    !IS_REFUSED.load(Relaxed)
}
