//! Bounds-checked views of memory that other processes change.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::mapping::Mapping;
use super::pages::PrivateCopy;
use super::sync::AtomicU64;

struct Memory {
    mapping: Mapping,
    #[cfg(loom)]
    model: super::model::Shadow,
}

/// A range of a mapping, which it keeps alive. Its start is a multiple of 8.
#[derive(Clone)]
pub(crate) struct Region {
    start: NonNull<u8>,
    len: usize,
    memory: Arc<Memory>,
}

// SAFETY: the safe methods reach the bytes through atomics, and the unsafe ones make the caller
// rule out races.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// Maps the first `len` bytes of `file`.
    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        Self::shared_at(file, 0, len)
    }

    /// Maps `len` bytes of `file` from `offset`, a multiple of the page size.
    pub fn shared_at(file: &File, offset: usize, len: usize) -> io::Result<Self> {
        Ok(Self::whole(Mapping::shared(file, offset, len)?, len))
    }

    /// Zeroed memory of this process alone.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Ok(Self::whole(Mapping::anonymous(len)?, len))
    }

    fn whole(mapping: Mapping, len: usize) -> Self {
        let memory = Memory {
            #[cfg(loom)]
            model: super::model::Shadow::new(mapping.start(), len),
            mapping,
        };
        Self { start: memory.mapping.start(), len, memory: Arc::new(memory) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// For hints alone: it may be out of bounds.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const u8 {
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    fn holds(&self, offset: usize, len: usize) -> bool {
        offset.is_multiple_of(8) && offset <= self.len && len <= self.len - offset
    }

    /// The `len` bytes at `offset`, a multiple of 8.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(self.holds(offset, len), "{len} bytes at {offset} are outside a region of {}", self.len);
        // SAFETY: just checked to be in bounds.
        Self { start: unsafe { self.start.add(offset) }, len, memory: self.memory.clone() }
    }

    /// The word at `offset`, a multiple of 8.
    #[inline(always)]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        assert!(self.holds(offset, 8));
        // SAFETY: just checked.
        unsafe { self.atomic_unchecked(offset) }
    }

    /// # Safety
    /// `offset` is a multiple of 8, and at least 8 below the length.
    #[inline(always)]
    pub unsafe fn atomic_unchecked(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(self.holds(offset, 8));
        // SAFETY: in bounds, by the caller's promise.
        let address = unsafe { self.start.add(offset) };
        #[cfg(loom)]
        return self.memory.model.atomic(address);
        // SAFETY: it is aligned, mapped while `self` lives, and any bits are a valid integer.
        #[cfg(not(loom))]
        return unsafe { address.cast().as_ref() };
    }

    /// The word at `offset`, as a handle that needs no further check.
    pub fn word(&self, offset: usize) -> Word {
        Word { atomic: NonNull::from(self.atomic(offset)), _memory: self.memory.clone() }
    }

    /// Copies out bytes that may be changing. Each word is whole; the copy as a whole may be torn.
    #[inline]
    pub fn load(&self, offset: usize, into: &mut [u8]) {
        assert!(self.holds(offset, into.len().next_multiple_of(8)));
        // SAFETY: every index used below is that of a word in the range just checked.
        let word =
            |index: usize| unsafe { self.atomic_unchecked(offset + index * 8) }.load(Relaxed).to_le_bytes();
        let (words, rest) = into.as_chunks_mut::<8>();
        words.iter_mut().enumerate().for_each(|(index, into)| *into = word(index));
        if !rest.is_empty() {
            rest.copy_from_slice(&word(words.len())[..rest.len()]);
        }
    }

    /// As [`load`](Self::load), at the speed of `memcpy`, for a caller that finds out afterwards whether the copy is whole.
    #[cfg(all(feature = "recording", not(loom)))]
    pub fn append_to(&self, offset: usize, len: usize, into: &mut Vec<u8>) {
        assert!(self.holds(offset, len));
        into.reserve(len);
        // SAFETY: the source was just checked, and the spare capacity is this long and exclusive. A sender may be writing: as with any
        // seqlock, the caller then discards the copy unread. Any bits are bytes.
        unsafe {
            self.address(offset).copy_to_nonoverlapping(into.as_mut_ptr().add(into.len()), len);
            into.set_len(into.len() + len);
        }
    }

    /// Copies in bytes that may be being read, and zeroes the rest of the last word.
    pub fn store(&self, offset: usize, from: &[u8]) {
        for (index, part) in from.chunks(8).enumerate() {
            let mut word = [0; 8];
            word[..part.len()].copy_from_slice(part);
            self.atomic(offset + index * 8).store(u64::from_le_bytes(word), Relaxed);
        }
    }

    /// The bytes of a payload that the caller is about to read.
    ///
    /// # Safety
    /// The range starts at a multiple of 8, and is in bounds.
    #[inline(always)]
    pub unsafe fn for_reading(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        debug_assert!(self.holds(offset, len));
        // SAFETY: in bounds, by the caller's promise.
        let bytes = NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len);
        #[cfg(loom)]
        self.memory.model.read(bytes);
        bytes
    }

    /// The bytes of a payload that the caller is about to write.
    ///
    /// # Safety
    /// The range starts at a multiple of 8, and is in bounds.
    #[inline(always)]
    pub unsafe fn for_writing(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        debug_assert!(self.holds(offset, len));
        // SAFETY: in bounds, by the caller's promise.
        let bytes = NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len);
        #[cfg(loom)]
        self.memory.model.write(bytes);
        bytes
    }

    /// Copies in a payload.
    ///
    /// # Safety
    /// The range starts at a multiple of 8, is in bounds, and no reference into it is alive.
    #[inline(always)]
    pub unsafe fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: the caller's promise. It also keeps `from`, a reference, out of the range.
        unsafe {
            let into = self.for_writing(offset, from.len()).cast::<u8>();
            into.as_ptr().copy_from_nonoverlapping(from.as_ptr(), from.len());
        }
        // The model keeps bytes and atomics apart, and `load` reads the atomics.
        #[cfg(loom)]
        self.store(offset, from);
    }

    /// The region as numbers that any process may change.
    ///
    /// # Safety
    /// While the slice lives, no other thread reaches these addresses.
    #[cfg(feature = "shard")]
    pub unsafe fn cells(&self) -> &[std::cell::Cell<f32>] {
        // SAFETY: aligned, in bounds, and valid for any bits; the caller rules out other threads.
        unsafe { NonNull::slice_from_raw_parts(self.start.cast(), self.len / 4).as_ref() }
    }

    /// Maps every page now. The bytes must be allocated in the file.
    pub fn prefault(&self) {
        self.memory.mapping.prefault(self.offset_in_mapping(), self.len);
    }

    /// As [`prefault`](Self::prefault), and leaves the pages the size that they are.
    pub fn populate(&self) {
        self.memory.mapping.populate(self.offset_in_mapping(), self.len);
    }

    /// Replaces the pages with private copies at the same address. It aborts if there is no memory for them.
    ///
    /// # Safety
    /// The region starts on a page, nothing else is on its pages, and no thread of this process writes it.
    pub unsafe fn make_private(&self) {
        let bytes = std::ptr::slice_from_raw_parts(self.address(0), self.len);
        // SAFETY: `self` keeps them mapped, and by the caller's promise no thread can tell the copy from the original.
        unsafe { PrivateCopy::of(bytes).install() };
    }

    /// Frees the pages, in the file too. A filesystem that cannot keeps them until the file goes.
    ///
    /// # Safety
    /// The region starts on a page, nothing else is on its pages, and no reference into it is alive.
    pub unsafe fn discard(&self) {
        // SAFETY: the caller's promise.
        let _ = unsafe { self.memory.mapping.remove(self.offset_in_mapping(), self.len) };
    }

    fn offset_in_mapping(&self) -> usize {
        self.start.addr().get() - self.memory.mapping.start().addr().get()
    }

    pub fn starts_mapping(&self) -> bool {
        self.offset_in_mapping() == 0
    }

    /// Whether both are parts of one mapping.
    pub fn shares_mapping_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    /// Whether no other region or word reaches this mapping.
    pub fn is_sole_view(&mut self) -> bool {
        Arc::get_mut(&mut self.memory).is_some()
    }

    /// Keeps the pages out of swap.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is mapped, and locking does not change its contents.
        Ok(unsafe { nix::sys::mman::mlock(self.start.cast(), self.len) }?)
    }
}

/// One shared word. It keeps its mapping alive.
#[derive(Clone)]
pub(crate) struct Word {
    atomic: NonNull<AtomicU64>,
    _memory: Arc<Memory>,
}

// SAFETY: it acts as an `Arc<AtomicU64>`.
unsafe impl Send for Word {}
// SAFETY: as for `Send`.
unsafe impl Sync for Word {}

impl Deref for Word {
    type Target = AtomicU64;

    #[inline(always)]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: made from a reference into `_memory`, which is still alive.
        unsafe { self.atomic.as_ref() }
    }
}
