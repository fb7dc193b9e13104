//! Swapping shared pages for private ones at the same address.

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

/// Some bytes of a file, at addresses of their own.
#[cfg(feature = "binding")]
#[allow(missing_debug_implementations)]
pub struct Window {
    /// It keeps the addresses, and unmaps them.
    reserved: Mapping,
    file: std::sync::Arc<std::fs::File>,
    /// The whole pages of the file that are mapped, and how far into `reserved`.
    pages: std::ops::Range<usize>,
    padding: usize,
    bytes: std::ops::Range<usize>,
}

#[cfg(feature = "binding")]
impl Window {
    /// Writes to one that is not shared stay in this process. The pages that it has not written show the file as it changes.
    pub(crate) fn new(
        file: &std::sync::Arc<std::fs::File>,
        bytes: std::ops::Range<usize>,
        is_shared: bool,
    ) -> std::io::Result<Self> {
        // A huge page is mapped in one step, if it is mapped whole and at a multiple of its size.
        let unit = super::HUGE_PAGE_BYTES;
        let pages = bytes.start - bytes.start % unit..bytes.end.next_multiple_of(unit);
        let reserved = Mapping::anonymous(pages.len() + unit)?;
        let padding = reserved.start().addr().get().wrapping_neg() % unit;
        let window = Self { reserved, file: file.clone(), pages, padding, bytes };
        // SAFETY: nothing uses the addresses yet.
        unsafe { window.reserved.overlay(padding, file, &window.pages, is_shared) }?;
        if is_shared {
            window.reserved.populate(window.offset(), window.bytes.len());
        }
        Ok(window)
    }

    fn offset(&self) -> usize {
        self.padding + self.bytes.start - self.pages.start
    }

    /// They are mapped, and writable, while this lives.
    pub fn bytes(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(
            self.reserved.start().as_ptr().wrapping_add(self.offset()),
            self.bytes.len(),
        )
    }

    /// From now on, writes stay in this process. It aborts if the kernel cannot do that, as the addresses may then be gone.
    pub fn unshare(&self) {
        // SAFETY: the window hands out only raw pointers, and the same bytes stay at the same addresses.
        unsafe { self.reserved.overlay(self.padding, &self.file, &self.pages, false) }
            .unwrap_or_else(|_| out_of_memory(self.pages.len()));
    }
}
