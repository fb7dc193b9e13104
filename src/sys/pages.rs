//! Swapping shared pages for a private copy at the same address.

use std::alloc::{Layout, handle_alloc_error};
use std::ptr::NonNull;

use super::mapping::{Mapping, page_bytes};

/// A copy of some pages, which can take their place. A process that has no memory for one aborts, as it would for
/// a `Vec`.
#[allow(missing_debug_implementations)]
pub struct PrivateCopy {
    /// The copy, the first page that it was made from, and their length. Nothing if no page was copied.
    pages: Option<(Mapping, NonNull<u8>, usize)>,
}

// SAFETY: the pointer is only an address until `install`, whose caller vouches for it.
unsafe impl Send for PrivateCopy {}

fn out_of_memory(bytes: usize) -> ! {
    handle_alloc_error(Layout::array::<u8>(bytes).expect("as much is mapped"))
}

impl PrivateCopy {
    /// Copies the pages that `bytes` touch. What another process writes meanwhile may be torn in the copy.
    ///
    /// # Safety
    /// `bytes` are mapped.
    pub unsafe fn of(bytes: *const [u8]) -> Self {
        let into_page = bytes.addr() % page_bytes();
        let first = NonNull::new(bytes.cast::<u8>().cast_mut().wrapping_sub(into_page));
        let Some(first) = first.filter(|_| !bytes.is_empty()) else { return Self { pages: None } };
        let len = (into_page + bytes.len()).next_multiple_of(page_bytes());
        let copy = Mapping::anonymous(len).unwrap_or_else(|_| out_of_memory(len));
        // SAFETY: a page is mapped whole if any byte of it is, and the new mapping is as long and overlaps nothing.
        unsafe { first.copy_to_nonoverlapping(copy.start(), len) };
        Self { pages: Some((copy, first, len)) }
    }

    /// Puts the copy in place of the pages that it was made from.
    ///
    /// # Safety
    /// Those are still mapped, and nothing in this process needs them to be shared, or to differ from the copy.
    pub unsafe fn install(self) {
        let Some((copy, target, len)) = self.pages else { return };
        // SAFETY: the caller's promise.
        unsafe { copy.move_to(target) }.unwrap_or_else(|_| out_of_memory(len));
    }
}

/// A second mapping of shared memory, whose pages can be replaced without the first one's users noticing.
#[cfg(feature = "binding")]
#[derive(Debug)]
pub struct Alias {
    pages: std::ops::Range<usize>,
    /// The first page of the original.
    original: usize,
}

#[cfg(feature = "binding")]
impl Alias {
    /// Maps the pages that `bytes` touch again. It fails unless they are shared.
    pub fn of(bytes: *const [u8]) -> std::io::Result<Self> {
        let into_page = bytes.addr() % page_bytes();
        let original = bytes.cast::<libc::c_void>().cast_mut().wrapping_byte_sub(into_page);
        let len = into_page + bytes.len();
        // SAFETY: with an old size of zero this maps shared pages again at a free address, and changes no mapping.
        let start = unsafe { libc::mremap(original, 0, len, libc::MREMAP_MAYMOVE) };
        if start == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error());
        }
        let start = start.expose_provenance();
        Ok(Self { pages: start..start + len, original: original.addr() })
    }

    /// The same bytes in this mapping. Panics unless they lie within the original.
    pub fn translate(&self, bytes: *const [u8]) -> *const [u8] {
        let offset = bytes.addr().wrapping_sub(self.original);
        assert!(offset <= self.pages.len() && bytes.len() <= self.pages.len() - offset);
        std::ptr::slice_from_raw_parts(
            std::ptr::with_exposed_provenance(self.pages.start + offset),
            bytes.len(),
        )
    }
}

#[cfg(feature = "binding")]
impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and whoever uses a pointer into it holds the value.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.pages.start), self.pages.len()) };
    }
}
