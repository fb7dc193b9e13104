//! Tells a value whether it has been carried into a child by `fork`.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::mapping::{Advice, Mapping, advise};

/// The process in which a value was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// On a page that the kernel zeroes in a child.
    current: &'static AtomicU64,
    epoch: u64,
}

impl Origin {
    pub fn here() -> io::Result<Self> {
        /// A child inherits this count, so its epoch differs from those of all its ancestors.
        static EPOCHS: AtomicU64 = AtomicU64::new(1);
        let current = wiped_on_fork()?;
        let fresh = EPOCHS.fetch_add(1, Relaxed);
        let epoch = current.compare_exchange(0, fresh, Relaxed, Relaxed).err().unwrap_or(fresh);
        Ok(Self { current, epoch })
    }

    #[inline(always)]
    pub fn is_here(self) -> bool {
        self.current.load(Relaxed) == self.epoch
    }
}

/// Made without a lock, which a `fork` in another thread could leave held for ever.
fn wiped_on_fork() -> io::Result<&'static AtomicU64> {
    static PAGE: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());
    // Acquire: pairs with the exchange below, in whichever thread won it.
    if PAGE.load(Acquire).is_null() {
        let page = Mapping::anonymous(8)?;
        advise(page.start(), 8, Advice::WipeOnFork)?;
        if PAGE.compare_exchange(std::ptr::null_mut(), page.start().cast().as_ptr(), AcqRel, Acquire).is_ok()
        {
            std::mem::forget(page);
        }
    }
    // SAFETY: it now points to a zero-initialised page that is never unmapped.
    Ok(unsafe { &*PAGE.load(Acquire) })
}
