//! A pool's chunks as this process has mapped them, and the pages under their buffers.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::protocol::pool::layout::{self, CHUNKS, CLASSES, Census, Chunk, END, FIRST_CHUNK, stride};
use crate::protocol::pool::{Descriptor, Held, Hint};
use crate::segment::Segment;
use crate::sys::{HUGE_PAGE_BYTES, Region};

struct Mapped {
    offset: usize,
    memory: Region,
    /// Each buffer's backing when this process last mapped its pages. Only the buffer's holder uses an entry.
    seen: Box<[AtomicU64]>,
}

pub(super) struct Chunks {
    pub segment: Arc<Segment>,
    pub hints: Vec<Hint>,
    /// By class, and then by number.
    mapped: Vec<OnceLock<Mapped>>,
}

impl Chunks {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            hints: (0..CLASSES).map(|class| Hint(segment.region().word(layout::hint(class)))).collect(),
            mapped: (0..CLASSES * CHUNKS).map(|_| OnceLock::new()).collect(),
            segment,
        }
    }

    /// Its offset in the file, or zero.
    fn offset(&self, chunk: Chunk) -> usize {
        // Acquire: pairs with `make`, so the file has its length.
        self.segment.region().atomic(chunk.entry()).load(Acquire) as usize
    }

    /// Gives the file this chunk, unless another peer is quicker. That wastes only a page of descriptors.
    pub fn make(&self, chunk: Chunk) -> Result<()> {
        if self.offset(chunk) == 0 {
            let (region, bytes) = (self.segment.region(), chunk.bytes().next_multiple_of(HUGE_PAGE_BYTES));
            let taken = region.atomic(END).fetch_add(bytes as u64, Relaxed) as usize;
            let offset =
                FIRST_CHUNK + Some(taken).filter(|taken| *taken < 1 << 60).ok_or_else(|| self.misfit())?;
            self.segment.allocate(offset + chunk.states(), chunk.descriptor_bytes())?;
            // Release: pairs with `offset`.
            let _ = region.atomic(chunk.entry()).compare_exchange(0, offset as u64, Release, Relaxed);
        }
        Ok(())
    }

    fn misfit(&self) -> crate::Error {
        self.segment.corrupt("a chunk of buffers lies where none can")
    }

    fn map(&self, chunk: Chunk) -> Result<Option<&Mapped>> {
        let mapped = &self.mapped[chunk.class * CHUNKS + chunk.number];
        if mapped.get().is_none() {
            let offset = self.offset(chunk);
            if offset == 0 {
                return Ok(None);
            } else if !offset.is_multiple_of(HUGE_PAGE_BYTES) {
                return Err(self.misfit());
            }
            let memory = self.segment.map_part(offset, chunk.bytes())?;
            // A copied file may have holes where the original had zeros.
            self.segment.allocate(offset + chunk.states(), chunk.descriptor_bytes())?;
            let _ = mapped.set(Mapped { offset, memory, seen: chunk.indices().map(|_| 0.into()).collect() });
        }
        Ok(mapped.get())
    }

    /// Nothing, if the chunk has yet to be made.
    pub fn descriptor(&self, chunk: Chunk, index: usize) -> Result<Option<Descriptor<'_>>> {
        let (within, stride) = (index - chunk.indices().start, stride(chunk.class));
        Ok(self.map(chunk)?.map(|mapped| Descriptor {
            memory: &mapped.memory,
            payload: within * stride,
            stride,
            state: chunk.states() + 8 * within,
            backing: chunk.states() + 8 * (chunk.len() + within),
            hint: &self.hints[chunk.class],
            index,
        }))
    }

    pub fn for_each(&self, mut visit: impl FnMut(Descriptor<'_>)) -> Result<()> {
        for chunk in Chunk::all().filter(|chunk| self.offset(*chunk) != 0) {
            for index in chunk.indices() {
                self.descriptor(chunk, index)?.into_iter().for_each(&mut visit);
            }
        }
        Ok(())
    }

    /// Sees to it that a buffer's first `bytes` have pages, and that this process has them mapped.
    pub fn back(&self, class: usize, held: &mut Held, bytes: usize) -> Result<()> {
        let chunk = Chunk::of(class, held.index()).expect("it is held");
        let (mapped, within) = (self.map(chunk)?.expect("it is held"), held.index() - chunk.indices().start);
        let before = held.backing();
        let wanted = before.grown_to(bytes.max(before.bytes()).min(stride(class)));
        if mapped.seen[within].load(Relaxed) != wanted.0 {
            // What the word says is not trusted: a page that is missing would be a SIGBUS.
            self.segment.allocate(mapped.offset + within * stride(class), wanted.bytes())?;
            held.set_backing(wanted);
            held.memory().part(0, wanted.bytes()).populate();
            mapped.seen[within].store(wanted.0, Relaxed);
        }
        Ok(())
    }

    /// The bytes that all buffers' pages take. The kernel keeps this count, so no kill can make it wrong.
    pub fn used_bytes(&self) -> Result<u64> {
        let failed = |cause| self.segment.place().io("measure", cause);
        let file = self.segment.file().metadata().map_err(failed)?;
        // A pool always has holes, so this kernel counts them too, as gVisor does.
        if file.blocks() * 512 >= file.len() {
            let Census { free, held, sent } = Census::of(self.segment.file()).map_err(failed)?;
            return Ok(free.bytes.saturating_add(held.bytes).saturating_add(sent.bytes));
        }
        let descriptors = Chunk::all().filter(|chunk| self.offset(*chunk) != 0).map(Chunk::descriptor_bytes);
        Ok((file.blocks() * 512).saturating_sub((layout::BYTES + descriptors.sum::<usize>()) as u64))
    }
}
