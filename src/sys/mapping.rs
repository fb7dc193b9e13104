//! An owned memory mapping.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap, mmap_anonymous, mremap, munmap};

/// The size of a huge page, where base pages are 4 KiB.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Unmapped on drop. It hands out raw pointers only, since a peer may change the bytes.
pub(super) struct Mapping {
    /// What `munmap` gets. It may begin before `start`.
    reserved: NonNull<[u8]>,
    start: NonNull<u8>,
}

// SAFETY: a mapping belongs to the process and not to a thread, and this type never accesses it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory, committed as it is touched.
    pub fn anonymous(bytes: usize) -> io::Result<Self> {
        Self::reserve(bytes, READ_WRITE)
    }

    /// The first `bytes` of `file`, shared. The address is a multiple of the huge page size, without
    /// which the kernel cannot use huge pages for it.
    pub fn shared(file: &File, bytes: usize) -> io::Result<Self> {
        let mut mapping = Self::reserve(bytes.saturating_add(HUGE_PAGE_BYTES), ProtFlags::PROT_NONE)?;
        let address = NonZeroUsize::new(mapping.start.addr().get().next_multiple_of(HUGE_PAGE_BYTES));
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: `MAP_FIXED` replaces only pages of the reservation above, which nothing uses: the
        // address is less than a huge page into it, and it is a huge page longer than `bytes`.
        mapping.start = unsafe { mmap(address, length(bytes)?, READ_WRITE, flags, file, 0) }?.cast();
        Ok(mapping)
    }

    /// An inaccessible page of `file` that keeps its open file description alive in this process,
    /// and in no child.
    pub fn anchor(file: &File) -> io::Result<Self> {
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start = unsafe { mmap(None, length(1)?, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED, file, 0) }?;
        let mapping = Self::owning(start.cast(), 1);
        advise(mapping.start, 1, Advice::DontFork)?;
        Ok(mapping)
    }

    fn reserve(bytes: usize, protection: ProtFlags) -> io::Result<Self> {
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(None, length(bytes)?, protection, flags) }?;
        Ok(Self::owning(start.cast(), bytes))
    }

    fn owning(start: NonNull<u8>, bytes: usize) -> Self {
        Self { reserved: NonNull::slice_from_raw_parts(start, bytes), start }
    }

    /// Moves an anonymous mapping's pages over those at `address`, whose owner unmaps them in the end.
    ///
    /// # Safety
    /// The pages there are mapped, and nothing depends on what they were.
    pub unsafe fn move_to(self, address: NonNull<u8>) -> io::Result<()> {
        let (bytes, flags) = (self.reserved.len(), MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED);
        // SAFETY: the source is this value's, which ends here, and the caller vouches for the target.
        unsafe { mremap(self.start.cast(), bytes, bytes, flags, Some(address.cast())) }?;
        std::mem::forget(self);
        Ok(())
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and whoever uses a pointer into it holds the value.
        let _ = unsafe { munmap(self.reserved.cast(), self.reserved.len()) };
    }
}

fn length(bytes: usize) -> io::Result<NonZeroUsize> {
    NonZeroUsize::new(bytes).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// The kinds of `madvise` that leave this process's memory as it reads now.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum Advice {
    DontFork = libc::MADV_DONTFORK,
    WipeOnFork = libc::MADV_WIPEONFORK,
    PopulateWrite = libc::MADV_POPULATE_WRITE,
    /// `MADV_COLLAPSE`, which libc defines for glibc alone.
    Collapse = 25,
}

/// Advises the kernel on the pages that `bytes` from `start` touch.
pub(super) fn advise(start: NonNull<u8>, bytes: usize, advice: Advice) -> io::Result<()> {
    // SAFETY: `sysconf` has no preconditions.
    let into_page = start.addr().get() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page = start.as_ptr().wrapping_sub(into_page);
    // SAFETY: no `Advice` changes what this process reads at any address.
    nix::errno::Errno::result(unsafe { libc::madvise(page.cast(), bytes + into_page, advice as i32) })?;
    Ok(())
}
