//! Swapping shared pages for a private copy at the same address, so that an array on them never changes.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

use crate::process::{Register, lock};

/// The arrays that lie in a ring.
static LOANS: Register<Loan> = Register::new();
/// Their copies, from just before a `fork` until just after. Only locked under the GIL.
static COPIES: Mutex<Vec<(Copy, Arc<Loan>)>> = Mutex::new(Vec::new());

pub fn page_bytes() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has pages") as usize
}

/// A mapping that this value owns.
pub struct Pages(pub Range<usize>);

impl Pages {
    fn mapped(address: *mut libc::c_void, len: usize) -> io::Result<Self> {
        let start = address.expose_provenance();
        if address == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self(start..start + len))
        }
    }

    /// A second mapping of shared memory. It starts on the page on which `bytes` do.
    pub fn alias(bytes: *const [u8]) -> io::Result<Self> {
        let before = bytes.addr() % page_bytes();
        let (start, len) = (bytes.cast::<libc::c_void>().wrapping_byte_sub(before), before + bytes.len());
        // SAFETY: with an old size of zero this maps shared pages again at a free address, and changes no mapping.
        Self::mapped(unsafe { libc::mremap(start.cast_mut(), 0, len, libc::MREMAP_MAYMOVE) }, len)
    }

    fn start(&self) -> *mut libc::c_void {
        ptr::with_exposed_provenance_mut(self.0.start)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and every array in it holds the value.
        unsafe { libc::munmap(self.start(), self.0.len()) };
    }
}

/// What an array in a ring holds.
pub struct Loan {
    bytes: Range<usize>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Loan {
    /// # Safety
    /// `bytes` are in the data of a ring, which stays mapped while `owner` lives.
    pub unsafe fn new(bytes: *const [u8], owner: impl Any + Send + Sync) -> Arc<Self> {
        let start = bytes.expose_provenance();
        let loan = Arc::new(Self { bytes: start..start + bytes.len(), _owner: Box::new(owner) });
        LOANS.add(Arc::downgrade(&loan));
        loan
    }

    /// A copy of its pages. It aborts if there is no memory for one.
    pub fn copy(&self) -> Copy {
        let start = self.bytes.start - self.bytes.start % page_bytes();
        let len = (self.bytes.end - start).next_multiple_of(page_bytes());
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        if self.bytes.is_empty() {
            return Copy(None);
        }
        // SAFETY: the kernel picks a free address.
        let pages = Pages::mapped(unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) }, len);
        let pages = pages.unwrap_or_else(|_| out_of_memory(len));
        // SAFETY: the owner keeps these pages mapped. Other records on them may be changing, and nothing reads those
        // from the copy.
        unsafe {
            ptr::copy_nonoverlapping(ptr::with_exposed_provenance::<u8>(start), pages.start().cast(), len)
        };
        Copy(Some((pages, start)))
    }
}

fn out_of_memory(len: usize) -> ! {
    std::alloc::handle_alloc_error(std::alloc::Layout::array::<u8>(len).expect("as much is mapped"))
}

/// Private pages, and the address of those that they copy.
pub struct Copy(Option<(Pages, usize)>);

impl Copy {
    /// # Safety
    /// The loan is alive, and from now on this process reaches its pages only through arrays that are alive now.
    pub unsafe fn install(self) {
        let Some((pages, target)) = self.0 else { return };
        let (len, flags) = (pages.0.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: the source ends here, and the arrays at the target read the same afterwards.
        if unsafe { libc::mremap(pages.start(), len, len, flags, target) } == libc::MAP_FAILED {
            out_of_memory(len);
        }
        std::mem::forget(pages);
    }
}

/// A child's copies must be made before the parent can release their records.
pub fn before_fork() {
    *lock(&COPIES) = LOANS.alive().into_iter().map(|loan| (loan.copy(), loan)).collect();
}

pub fn after_fork(is_child: bool) {
    let copies = std::mem::take(&mut *lock(&COPIES));
    if is_child {
        // SAFETY: the loan is held beside its copy, and no inherited handle touches its ring.
        copies.into_iter().for_each(|(copy, _loan)| unsafe { copy.install() });
        LOANS.clear();
    }
}
