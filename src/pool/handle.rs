//! Opening a pool, and allocating, giving and taking its buffers.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;

use super::PoolBuffer;
use super::chunks::Chunks;
use crate::channel::is_worth_keeping;
use crate::message::BufferHandle;
use crate::protocol::pool::layout::{self, Chunk, MAX_BYTES, PEERS, class_of};
use crate::protocol::pool::{Held, Holder};
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, Status};
use crate::segment::{Kind, Peer, Place, Role, Segment, Spec};
use crate::{Error, Receiver, Result, Sender};

/// Opens a [`Pool`], where there is an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    name: String,
    folder: Option<PathBuf>,
    limit: Option<u64>,
    group_access: bool,
}

/// Shared buffers of any size. One is written in place, sent as a handle, and freed in any order. Its pages are then
/// reused while they are warm.
///
/// The buffers of a process that dies come back. One that has been sent belongs to its message, and outlives its sender.
/// Threads may share a pool.
///
/// ```
/// use ringshard::{Pool, Queue};
///
/// let (pool, queue) = (Pool::named("doc-pool").open()?, Queue::named("doc-pool-frames"));
/// let mut frame = pool.alloc(6 << 20)?;
/// frame.fill(7);
/// pool.send(&mut queue.sender()?, frame)?;
///
/// let frame = pool.recv(&mut queue.receiver()?)?; // in another process
/// assert_eq!((frame.len(), frame[0]), (6 << 20, 7));
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Pool {
    chunks: Chunks,
    holder: Arc<Holder>,
    _peer: Peer,
    /// Its buffers watch this, to learn that it has gone.
    life: Arc<()>,
    /// The peer table's count of changes when nobody who had gone held a buffer, or zero.
    reclaimed_at: AtomicU64,
}

impl PoolBuilder {
    /// The folder that holds the pool. The default is `$RINGSHARD_DIR`, or else the user's own folder in `/dev/shm`.
    pub fn dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// The most bytes that all buffers may take, each rounded up to 4 KiB. The default is the existing pool's, or
    /// else whatever the filesystem has.
    pub fn limit(self, bytes: u64) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// If this creates the pool, lets the file's group use it too.
    pub fn group_access(self, yes: bool) -> Self {
        Self { group_access: yes, ..self }
    }

    /// Opens the pool, or creates it. Up to 1,024 handles may be open on one.
    pub fn open(&self) -> Result<Pool> {
        let place = Place::new(self.folder.as_deref(), &self.name)?;
        self.join(Segment::open(place, Kind::Pool, Some(&self.spec()?), is_worth_keeping)?)
    }

    /// A pool in a file that is in no folder. An empty one is made into a pool.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn open_in(&self, file: std::fs::File) -> Result<Pool> {
        let place = Place::new(self.folder.as_deref(), &self.name)?;
        self.join(Segment::in_file(&place, file, Kind::Pool, Some(&self.spec()?), None)?)
    }

    fn spec(&self) -> Result<Spec> {
        if self.limit == Some(0) {
            return Err(Error::Invalid("a pool's limit cannot be zero".into()));
        }
        let mut parameters = Parameters::default();
        parameters[0] = self.limit.unwrap_or(0);
        Ok(Spec {
            version: Spec::NEWEST,
            slots: PEERS,
            parameters,
            bytes: layout::BYTES,
            allocated: vec![(layout::END, layout::BYTES - layout::END)],
            flags: Header::DURABLE | Header::GROWS,
            group_access: self.group_access,
        })
    }

    fn join(&self, segment: Segment) -> Result<Pool> {
        let (header, segment) = (*segment.header(), Arc::new(segment));
        if (header.slots(), header.bytes) != (PEERS, layout::BYTES as u64) {
            return Err(segment.misfit());
        } else if let Some(asked) = self.limit.filter(|asked| *asked != header.parameters[0]) {
            let found = Some(header.parameters[0]).filter(|limit| *limit > 0);
            let found = found.map_or("no limit".into(), |limit| format!("a limit of {}", ByteSize(limit)));
            return Err(segment
                .place()
                .mismatch(format_args!("has {found}, and was opened with {}", ByteSize(asked))));
        }
        segment.allocate(layout::END, layout::BYTES - layout::END)?;
        let chunks = Chunks::new(segment.clone());
        let (peer, holder) = Peer::join(&segment, Role::Holder, 0..PEERS, |token| {
            if segment.state(token.slot()).status() != Status::Unused {
                reclaim(&chunks, |slot| slot == token.slot())?;
            }
            Ok(Holder::new(token, segment.region()))
        })?;
        Ok(Pool { chunks, holder, _peer: peer, life: Arc::default(), reclaimed_at: AtomicU64::new(0) })
    }
}

/// Frees the buffers whose holders are gone, and returns whether there were any.
fn reclaim(chunks: &Chunks, mut is_gone: impl FnMut(usize) -> bool) -> Result<bool> {
    let mut has_freed = false;
    chunks.for_each(|buffer| has_freed |= buffer.reclaim(&mut is_gone))?;
    // Also for a peer that was killed just after it had freed one.
    chunks.hints.iter().for_each(|hint| hint.lower(0));
    Ok(has_freed)
}

impl Pool {
    /// The pool of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> PoolBuilder {
        PoolBuilder { name: name.into(), folder: None, limit: None, group_access: false }
    }

    fn segment(&self) -> Result<&Segment> {
        Some(&*self.chunks.segment).filter(|segment| segment.origin().is_here()).ok_or(Error::Forked)
    }

    /// A buffer of up to 256 GiB, which holds whatever its last user left there. It never waits: past the limit, or
    /// on a full filesystem, the error is [`Error::NoSpace`].
    pub fn alloc(&self, bytes: usize) -> Result<PoolBuffer> {
        if bytes > MAX_BYTES {
            return Err(Error::Invalid(format!(
                "a pool's buffer holds up to 256 GiB, and not {bytes} bytes"
            )));
        }
        let (class, pages) = (class_of(bytes), bytes.next_multiple_of(PAGE_BYTES));
        let mut held = self.acquire(class)?;
        if held.backing().bytes() < pages && self.reclaim()? {
            drop(held);
            held = self.acquire(class)?;
        }
        if let Err(error) = self.grow(class, &mut held, pages) {
            if !matches!(error, Error::NoSpace { .. }) {
                return Err(error);
            }
            self.trim()?;
            self.grow(class, &mut held, pages).inspect_err(|_| held.discard())?;
        }
        Ok(self.buffer(held, class, bytes))
    }

    fn buffer(&self, held: Held, class: usize, len: usize) -> PoolBuffer {
        PoolBuffer { held: Some(held), class, len, pool: Arc::downgrade(&self.life) }
    }

    fn acquire(&self, class: usize) -> Result<Held> {
        let place = self.segment()?.place();
        self.chunks.hints[class].search(|index| {
            let chunk = Chunk::of(class, index).ok_or_else(|| {
                Error::no_space(format!("{place} has 16 million buffers of this size, the most it can"))
            })?;
            self.chunks.make(chunk)?;
            Ok(self.chunks.descriptor(chunk, index)?.and_then(|buffer| buffer.acquire(&self.holder)))
        })
    }

    fn grow(&self, class: usize, held: &mut Held, bytes: usize) -> Result<()> {
        let segment = self.segment()?;
        let (limit, more) = (segment.header().parameters[0], bytes.saturating_sub(held.backing().bytes()));
        let check = |coming: usize| match (limit > 0 && more > 0)
            .then(|| self.chunks.used_bytes())
            .transpose()?
        {
            Some(used) if used + coming as u64 > limit => Err(Error::no_space(format!(
                "a buffer of {} does not fit in {}: {} of its limit of {} are in use\n  drop some buffers, or raise the limit",
                ByteSize(bytes as u64),
                segment.place(),
                ByteSize(used),
                ByteSize(limit),
            ))),
            _ => Ok(()),
        };
        check(more)?;
        self.chunks.back(class, held, bytes)?;
        // Another peer may have passed the first check at the same time.
        check(0).inspect_err(|_| held.discard())
    }

    /// Frees the buffers of peers that have gone, if any may have since the last time.
    fn reclaim(&self) -> Result<bool> {
        let segment = self.segment()?;
        segment.probe(&(0..PEERS))?;
        let (changes, mut is_settled) = (segment.changes(), true);
        if self.reclaimed_at.load(Relaxed) == changes {
            return Ok(false);
        }
        let has_freed = reclaim(&self.chunks, |slot| {
            if slot >= PEERS || segment.state(slot).status() == Status::Attached {
                return false;
            }
            // A peer that has closed keeps its lock with its buffers, and may die unannounced.
            let is_locked = segment.is_locked(slot).unwrap_or(true);
            is_settled &= !is_locked;
            !is_locked
        })?;
        self.reclaimed_at.store(if is_settled { changes } else { 0 }, Relaxed);
        Ok(has_freed)
    }

    /// Gives the pages of all free buffers back to the system.
    pub fn trim(&self) -> Result<()> {
        self.reclaim()?;
        self.chunks.for_each(|buffer| {
            let held = (buffer.backing().bytes() > 0).then(|| buffer.acquire(&self.holder)).flatten();
            held.into_iter().for_each(|mut held| held.discard());
        })
    }

    /// As [`trim`](Self::trim), once no handle will be taken any more: the buffers that were sent go too.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn empty(&self) -> Result<()> {
        self.segment()?;
        self.chunks.for_each(|buffer| drop(buffer.take(buffer.state().generation(), &self.holder)))?;
        self.trim()
    }

    /// Whether [`give`](Self::give) would take this buffer.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn holds(&self, buffer: &PoolBuffer) -> bool {
        buffer.held.as_ref().is_some_and(|held| held.is_of(&self.holder))
    }

    /// Gives up a buffer for a handle, by which one process can [take](Self::take) it. If this one is killed before the
    /// handle is sent, the buffer is lost until the pool is removed. So claim the message first.
    pub fn give(&self, mut buffer: PoolBuffer) -> Result<BufferHandle> {
        let segment = self.segment()?;
        let held = buffer.held.take_if(|held| held.is_of(&self.holder));
        let held = held.ok_or_else(|| {
            Error::Invalid(format!("this buffer is not of this handle on {}", segment.place()))
        })?;
        Ok(BufferHandle {
            pool_id: segment.header().id,
            pool_buffer: (buffer.class << 32 | held.index()) as u64,
            bytes: buffer.len as u64,
            generation: held.give(),
        })
    }

    /// The buffer that a handle stands for. One that has been taken already is [`Error::Invalid`].
    pub fn take(&self, handle: &BufferHandle) -> Result<PoolBuffer> {
        self.try_take(handle)?
            .ok_or_else(|| Error::Invalid("this handle's buffer has been taken already".into()))
    }

    /// Nothing, if it has been taken already.
    #[doc(hidden)]
    pub fn try_take(&self, handle: &BufferHandle) -> Result<Option<PoolBuffer>> {
        let segment = self.segment()?;
        let (class, index, len) =
            ((handle.pool_buffer >> 32) as usize, handle.pool_buffer as u32 as usize, handle.bytes as usize);
        let chunk = Chunk::of(class, index)
            .filter(|_| handle.pool_id == segment.header().id && len <= layout::stride(class));
        let buffer = chunk.map(|chunk| self.chunks.descriptor(chunk, index)).transpose()?.flatten();
        let buffer = buffer.ok_or_else(|| {
            Error::Invalid(format!("this handle is of another pool than {}", segment.place()))
        })?;
        let Some(mut held) = buffer.take(handle.generation, &self.holder) else { return Ok(None) };
        self.chunks.back(class, &mut held, len.next_multiple_of(PAGE_BYTES))?;
        Ok(Some(self.buffer(held, class, len)))
    }

    /// Sends a buffer on a queue, and waits for room if need be. If that fails, the buffer is freed.
    pub fn send(&self, sender: &mut Sender, buffer: PoolBuffer) -> Result<()> {
        let mut claim = sender.claim::<BufferHandle>()?;
        *claim = self.give(buffer)?;
        claim.commit();
        Ok(())
    }

    /// Waits for the next buffer on a queue. It passes over one that a receiver took just before it died.
    pub fn recv(&self, receiver: &mut Receiver) -> Result<PoolBuffer> {
        loop {
            if let Some(buffer) = self.try_take(&*receiver.recv::<BufferHandle>()?)? {
                return Ok(buffer);
            }
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool {}", self.chunks.segment.place())
    }
}
