//! An owned memory mapping. memmap2 makes, advises and unmaps it; nix does only what that crate lacks.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap, mremap};

/// The size of a huge page, where base pages are 4 KiB.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// libc defines it for glibc alone.
const MADV_COLLAPSE: i32 = 25;

pub(super) fn page_bytes() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has pages") as usize
}

/// Unmapped on drop. It hands out raw pointers only, since a peer may change the bytes.
pub(super) struct Mapping {
    raw: MmapRaw,
    /// The unused bytes at the start of `raw`, which align the rest.
    padding: usize,
}

impl Mapping {
    /// Zeroed private memory, committed as it is touched.
    pub fn anonymous(bytes: usize) -> io::Result<Self> {
        Ok(Self { raw: MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?.into(), padding: 0 })
    }

    /// These `bytes` of `file`, shared. If a huge page fits, the address is a multiple of that size, without
    /// which the kernel cannot use one.
    pub fn shared(file: &File, offset: usize, bytes: usize) -> io::Result<Self> {
        Self::try_shared(file, offset, bytes).map_err(|cause| super::limits::explain_mapping(cause, bytes))
    }

    fn try_shared(file: &File, offset: usize, bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE_BYTES {
            return Ok(Self {
                raw: MmapOptions::new().offset(offset as u64).len(bytes).map_raw(file)?,
                padding: 0,
            });
        }
        let raw = MmapOptions::new().len(bytes.saturating_add(HUGE_PAGE_BYTES)).map_raw(file)?;
        let aligned = raw.as_ptr().addr().next_multiple_of(HUGE_PAGE_BYTES);
        let length = NonZeroUsize::new(bytes).expect("it is at least a huge page");
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: `MAP_FIXED` replaces only pages of `raw`, which nothing uses yet: the address is less than a
        // huge page into it, and it is a huge page longer than `bytes`.
        unsafe { mmap(NonZeroUsize::new(aligned), length, protection, flags, file, offset as i64) }?;
        Ok(Self { padding: aligned - raw.as_ptr().addr(), raw })
    }

    /// A zeroed private page, followed by the page at `offset` of `file`, shared.
    pub fn private_page_before(file: &File, offset: usize) -> io::Result<Self> {
        let mapping = Self::anonymous(2 * page_bytes())?;
        let second = NonZeroUsize::new(mapping.raw.as_ptr().addr() + page_bytes());
        let length = NonZeroUsize::new(page_bytes()).expect("a page has bytes");
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: `MAP_FIXED` replaces only the second page of the new mapping, which nothing uses yet.
        unsafe {
            mmap(second, length, protection, MapFlags::MAP_SHARED | MapFlags::MAP_FIXED, file, offset as i64)
        }?;
        Ok(mapping)
    }

    /// A page of `file` that keeps its open file description alive in this process, and in no child. It is never read.
    pub fn anchor(file: &File) -> io::Result<Self> {
        let raw = MmapOptions::new().len(1).map_raw_read_only(file)?;
        raw.advise(Advice::DontFork)?;
        Ok(Self { raw, padding: 0 })
    }

    /// Makes these first bytes of private memory read as zeros again in a forked child.
    pub fn wipe_on_fork(&self, bytes: usize) -> io::Result<()> {
        self.advise_by_number(libc::MADV_WIPEONFORK, 0, bytes)
    }

    pub fn start(&self) -> NonNull<u8> {
        NonNull::new(self.raw.as_mut_ptr().wrapping_add(self.padding)).expect("no mapping is at address zero")
    }

    /// Maps the pages of a range now, as huge pages where the kernel will. Both steps only save time later, so a
    /// kernel that lacks them is no error.
    pub fn prefault(&self, offset: usize, bytes: usize) {
        let _ = self.advise_by_number(MADV_COLLAPSE, offset, bytes);
        self.populate(offset, bytes);
    }

    /// Maps the pages of a range now, as they are.
    pub fn populate(&self, offset: usize, bytes: usize) {
        let _ = self.raw.advise_range(Advice::PopulateWrite, self.padding + offset, bytes);
    }

    /// Maps these pages of `file` in place of those at `offset`. If they are not shared, they are copied on writing.
    ///
    /// # Safety
    /// Nothing depends on what those pages were.
    #[cfg(feature = "binding")]
    pub unsafe fn overlay(
        &self,
        offset: usize,
        file: &File,
        pages: &std::ops::Range<usize>,
        is_shared: bool,
    ) -> io::Result<()> {
        assert!(self.padding + offset + pages.len() <= self.raw.len());
        let Some(length) = NonZeroUsize::new(pages.len()) else { return Ok(()) };
        let (address, protection) =
            (self.start().addr().checked_add(offset), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        let sharing =
            if is_shared { MapFlags::MAP_SHARED } else { MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE };
        // SAFETY: `MAP_FIXED` replaces only pages of this mapping, and the caller vouches for those.
        unsafe {
            mmap(address, length, protection, sharing | MapFlags::MAP_FIXED, file, pages.start as i64)
        }?;
        Ok(())
    }

    /// Frees the pages of a range, in the file too.
    ///
    /// # Safety
    /// No reference into those pages is alive.
    pub unsafe fn remove(&self, offset: usize, bytes: usize) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.raw.unchecked_advise_range(UncheckedAdvice::Remove, self.padding + offset, bytes) }
    }

    /// Moves an anonymous mapping's pages over those at `address`, whose owner unmaps them in the end.
    ///
    /// # Safety
    /// The pages there are mapped, and nothing depends on what they were.
    pub unsafe fn move_to(self, address: NonNull<u8>) -> io::Result<()> {
        let bytes = self.raw.len();
        let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
        // SAFETY: the source is this value's, which ends here, and the caller vouches for the target.
        unsafe { mremap(self.start().cast(), bytes, bytes, flags, Some(address.cast())) }?;
        std::mem::forget(self);
        Ok(())
    }

    /// For the two kinds of advice that memmap2 lacks.
    fn advise_by_number(&self, advice: i32, offset: usize, bytes: usize) -> io::Result<()> {
        assert!(matches!(advice, MADV_COLLAPSE | libc::MADV_WIPEONFORK));
        let into_page = offset % page_bytes();
        let page = self.start().as_ptr().wrapping_add(offset - into_page);
        // SAFETY: neither kind changes what this process reads at any address.
        nix::errno::Errno::result(unsafe { libc::madvise(page.cast(), bytes + into_page, advice) })?;
        Ok(())
    }
}
