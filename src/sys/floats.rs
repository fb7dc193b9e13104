//! Floats that one process writes while others copy them.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use super::Region;
use super::cache::{prefetch, prefetch_for_writing};

/// A copy that races with a write may be torn, and the caller must find that out by other means. No reference into
/// the floats exists meanwhile, except the writer's own.
#[derive(Clone)]
pub(crate) struct Floats(Region);

impl Floats {
    pub fn new(region: Region) -> Self {
        Self(region)
    }

    #[inline(always)]
    pub fn prefetch_line(&self, start: usize) {
        prefetch(self.0.address(start.wrapping_mul(4)));
    }

    /// Starts to fetch a row. Any is harmless. One of whole lines is taken to start on a line.
    #[inline(always)]
    pub fn prefetch(&self, start: usize, len: usize, for_writing: bool) {
        let first = self.0.address(start.wrapping_mul(4));
        let (mut offset, end) = (0, 4 * len + if len.is_multiple_of(16) { 0 } else { first.addr() % 64 });
        while offset < end && len > 0 {
            if for_writing {
                prefetch_for_writing(first.wrapping_add(offset))
            } else {
                prefetch(first.wrapping_add(offset))
            }
            offset += 64;
        }
    }
}

#[cfg(not(loom))]
impl Floats {
    /// Valid for reading and writing `len` floats.
    #[inline(always)]
    fn pointer(&self, start: usize, len: usize) -> *mut f32 {
        assert!(start <= self.0.len() / 4 && len <= self.0.len() / 4 - start);
        self.0.address(4 * start).cast_mut().cast()
    }

    #[inline(always)]
    pub fn load(&self, start: usize, into: &mut [f32]) {
        // SAFETY: `pointer` checked the range, any bits are a float, and `into` is exclusive. A shard may be
        // writing: as with any seqlock, the caller then finds its version changed, and discards the copy unread.
        unsafe { self.pointer(start, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }

    /// Stores each float atomically, which is slower than [`store`](Self::store) and needs no promise.
    pub fn store_atomically(&self, start: usize, from: &[f32]) {
        let first = self.pointer(start, from.len()).cast::<u32>();
        for (index, value) in from.iter().enumerate() {
            // SAFETY: `pointer` checked the range, which is aligned and stays mapped while `self` lives.
            let cell = unsafe { std::sync::atomic::AtomicU32::from_ptr(first.add(index)) };
            cell.store(value.to_bits(), std::sync::atomic::Ordering::Relaxed);
        }
    }

    /// # Safety
    /// Nothing else in this process writes the range, or has a reference into it.
    #[inline(always)]
    pub unsafe fn store(&self, start: usize, from: &[f32]) {
        // SAFETY: `pointer` checked the range, and the caller keeps `from` out of it.
        unsafe { self.pointer(start, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    }

    /// # Safety
    /// As for [`store`](Self::store), for as long as `edit` runs.
    #[inline(always)]
    pub unsafe fn edit<R>(&self, start: usize, len: usize, edit: impl FnOnce(&mut [f32]) -> R) -> R {
        // SAFETY: `pointer` checked the range, any bits are a float, and the caller rules out other references.
        edit(unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len), len) })
    }
}

/// In the model each two floats are one relaxed atomic, so ranges must be even.
#[cfg(loom)]
impl Floats {
    pub fn load(&self, start: usize, into: &mut [f32]) {
        super::model::count_copy();
        self.0.load(4 * start, bytemuck::cast_slice_mut(into));
    }

    pub fn store_atomically(&self, start: usize, from: &[f32]) {
        self.0.store(4 * start, bytemuck::cast_slice(from));
    }

    pub unsafe fn store(&self, start: usize, from: &[f32]) {
        self.store_atomically(start, from);
    }

    pub unsafe fn edit<R>(&self, start: usize, len: usize, edit: impl FnOnce(&mut [f32]) -> R) -> R {
        let mut copy = vec![0.0; len];
        self.load(start, &mut copy);
        let result = edit(&mut copy);
        self.store_atomically(start, &copy);
        result
    }
}
