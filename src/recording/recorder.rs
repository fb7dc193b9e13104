//! Copying a channel's rings into blocks.
//!
//! A ring is released only once its records are written. So a successor finds in the ring all that the files lack, unless a sender has
//! given up on the dead recorder and overwritten it. That is a gap.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use zerocopy::IntoBytes;

use super::Recording;
use super::layout::{self, GapBody, RunHeader, StoredType};
use super::writer::{Writer, empty_block};
use crate::channel::follower::{Followed, Follower};
use crate::message::record::Header;
use crate::protocol::spsc::{Span, footer_in};
use crate::segment::Kind;
use crate::sys::clock;
use crate::wait::{Canceller, Deadline, Poll, Waiter};
use crate::{Error, Result};

/// A block is written once it has this much, which stays in the second-level cache.
const BLOCK_BYTES: usize = 256 << 10;
/// Or once its first message has waited this long.
const LINGER: Duration = Duration::from_millis(5);
/// Reading at a sender's heels would take each cache line from it several times, and make a run of each message.
const PAUSE: Duration = Duration::from_micros(10);

struct Ring {
    followed: Followed,
    /// Up to where it is in the block or the files, and up to where in the files.
    copied: u64,
    written: u64,
    /// Whether `copied` is past the end of its last run, by padding or a jump. Then only a head can tell readers where it is.
    has_skipped: bool,
    /// The first of its sampled stamps that may be wanted.
    next_stamp: u64,
}

/// Writes a queue's or a broadcast's messages to a folder. Its receivers still get them all. The [module](super) has an example.
pub struct Recorder {
    follower: Follower,
    waiter: Waiter,
    writer: Writer,
    rings: Vec<Ring>,
    block: Vec<u8>,
    /// The messages in the block, the time of the last, and when the first came.
    pending: u64,
    pending_time_ns: u64,
    pending_since: Option<Instant>,
    /// The types in the last span.
    seen_types: Vec<i32>,
    /// What turns the monotonic clock into the time since 1970. It is taken once, so that times never jump.
    clock_offset_ns: u64,
    recorded: u64,
    gaps: u64,
    max_messages: u64,
    keeps_open: bool,
}

impl Recorder {
    pub(super) fn new(
        follower: Follower,
        mut writer: Writer,
        folder: &Path,
        max_messages: u64,
        keeps_open: bool,
    ) -> Result<Self> {
        let (end, name, kind) =
            (Recording::at_end(folder)?, follower.place().name(), follower.kind().to_string());
        let is_resumed = !end.head.kind.is_empty();
        if is_resumed && (end.head.channel != name || end.head.kind != kind) {
            let (kind, channel) = (end.head.kind.escape_debug(), &end.head.channel);
            return Err(Error::mismatch(format!(
                "{folder:?} has a recording of the {kind} {channel:?}\n  record into another folder"
            )));
        }
        let (is_new_segment, was_complete) = (end.head.segment != follower.id(), end.head.is_complete);
        let now_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        (writer.sequence, writer.time_ns) = (end.sequence.unwrap_or(0), end.time_ns);
        writer.head = layout::Head {
            channel: name.into(),
            kind,
            segment: follower.id(),
            is_complete: false,
            ..end.head
        };
        if is_new_segment {
            (writer.head.base, writer.head.positions) = (writer.sequence, Default::default());
        }
        let mut recorder = Self {
            waiter: follower.waiter(),
            follower,
            writer,
            rings: Vec::new(),
            block: vec![0; layout::ALIGN],
            pending: 0,
            pending_time_ns: 0,
            pending_since: None,
            seen_types: Vec::new(),
            clock_offset_ns: now_ns.wrapping_sub(clock::monotonic_ns()),
            recorded: 0,
            gaps: 0,
            max_messages,
            keeps_open,
        };
        recorder.open_new_rings(!is_resumed)?;
        recorder.follower.hold();
        if is_resumed {
            recorder.writer.write_head()?;
            if is_new_segment && !was_complete {
                recorder.write_gap(0, None, 0)?;
            }
            // A head that has been lapped would stop its sender at once.
            for index in 0..recorder.rings.len() {
                if !recorder.rings[index].followed.tap.is_intact(recorder.rings[index].copied) {
                    recorder.jump(index)?;
                }
            }
        } else {
            recorder.begin()?;
        }
        Ok(recorder)
    }

    /// A ring that it has no position for is recorded from its start, or if the recording `is_new`, from where it is now.
    fn open_new_rings(&mut self, is_new: bool) -> Result<()> {
        for followed in self.follower.new_rings()? {
            let start = if is_new { self.follower.landing(followed.index)?.0 } else { 0 };
            let position = *self.writer.head.positions.entry(followed.index as u16).or_insert(start);
            self.writer.head.capacity = self.writer.head.capacity.max(followed.tap.capacity());
            self.writer.is_head_stale = true;
            self.follower.release(&followed, position);
            self.rings.push(Ring {
                followed,
                copied: position,
                written: position,
                has_skipped: false,
                next_stamp: 0,
            });
        }
        Ok(())
    }

    /// Chooses a new recording's start, now that the senders wait for it.
    fn begin(&mut self) -> Result<()> {
        for ring in &mut self.rings {
            let is_broadcast = self.follower.kind() == Kind::Broadcast;
            while is_broadcast || !ring.followed.tap.is_intact(ring.copied) {
                let (position, latest) = self.follower.landing(ring.followed.index)?;
                let (sequence, is_message) = latest.unwrap_or_default();
                let passed = ring.followed.tap.scan(position, 1, is_message.into(), drop);
                if let Some(span) = passed.map_err(|damage| self.follower.damaged(damage))? {
                    (ring.copied, self.writer.sequence) = (span.end, sequence + span.messages);
                    break;
                }
                self.waiter.admit(Deadline::Never)?;
            }
        }
        self.flush().and_then(|()| self.writer.write_head())
    }

    /// Why some sender will not wait for it though it is lossless, if one will not. It then marks gaps as a lossy one does.
    pub fn why_lossy(&self) -> Option<&'static str> {
        self.follower.why_lossy()
    }

    /// A handle that makes [`run`](Self::run) write what has been sent so far, and return.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// How many messages this recorder has taken.
    pub fn messages(&self) -> u64 {
        self.recorded
    }

    /// How many gaps it has marked.
    pub fn gaps(&self) -> u64 {
        self.gaps
    }

    /// Records until it is cancelled, has its count, or the senders have closed. After a sender's death it waits for the next.
    pub fn run(&mut self) -> Result<()> {
        let (mut tended, mut is_complete) = (Instant::now(), false);
        while self.recorded < self.max_messages && !is_complete {
            let began = Instant::now();
            if let Err(error) = self.waiter.admit(Deadline::Never) {
                matches!(error, Error::Cancelled).then_some(()).ok_or(error)?;
                self.drain()?;
                break;
            }
            let has_moved = self.copy_all()?;
            if self.pending_since.is_some_and(|since| began - since >= LINGER) {
                self.flush()?;
            }
            if began - tended >= Duration::from_secs(1) || self.writer.due_in().is_zero() {
                tended = began;
                self.writer.tend()?;
            }
            if !has_moved {
                is_complete = self.wait()?;
            }
            while has_moved && began.elapsed() < PAUSE {
                std::hint::spin_loop();
            }
        }
        self.flush()?;
        self.writer.head.is_complete = is_complete;
        self.writer.write_head().and_then(|()| self.writer.sync())
    }

    /// Takes what has been sent. A sender that goes on cannot keep it, since it takes no more than a lap.
    fn drain(&mut self) -> Result<()> {
        self.open_new_rings(false)?;
        for index in 0..self.rings.len() {
            // This may jump a gap.
            self.copy(index)?;
            let end = self.rings[index].copied + self.rings[index].followed.tap.capacity() as u64;
            while self.rings[index].copied < end && self.copy(index)? {}
        }
        Ok(())
    }

    /// Returns whether the senders have closed, and left nothing.
    fn wait(&mut self) -> Result<bool> {
        let Self { follower, waiter, rings, .. } = self;
        let is_ready =
            || follower.is_stale() || rings.iter().any(|ring| ring.followed.tap.is_ready(ring.copied));
        // The senders come first, so that all their messages are seen after their end.
        if !self.keeps_open
            && follower.closed_senders().is_some_and(|count| count > 0 || self.recorded > 0)
            && !is_ready()
        {
            return Ok(true);
        }
        let linger = self.pending_since.map_or(Duration::MAX, |since| LINGER.saturating_sub(since.elapsed()));
        let waited = waiter.until(Deadline::After(linger.min(self.writer.due_in())), |poll| {
            if poll == Poll::Probe && !is_ready() {
                follower.probe()?;
            }
            Ok(is_ready().then_some(()))
        });
        match waited {
            Ok(_) | Err(Error::Cancelled) => Ok(false),
            Err(error) => self.flush().and(Err(error)),
        }
    }

    fn copy_all(&mut self) -> Result<bool> {
        if self.follower.is_stale() {
            self.open_new_rings(false)?;
        }
        (0..self.rings.len()).try_fold(false, |has_moved, index| Ok(self.copy(index)? | has_moved))
    }

    /// Copies one run. Returns whether the ring's position has moved.
    fn copy(&mut self, index: usize) -> Result<bool> {
        let Self { rings, seen_types, follower, .. } = self;
        let (Ring { followed: Followed { tap, .. }, copied, .. }, left) =
            (&rings[index], self.max_messages - self.recorded);
        if left == 0 || !tap.is_ready(*copied) {
            return Ok(false);
        }
        seen_types.clear();
        let note = |id| seen_types.extend((!seen_types.contains(&id)).then_some(id));
        // A quarter of the ring at most, so that its sender works on while that is written.
        let quarter = tap.capacity() as u64 / 4;
        let span = tap
            .scan(*copied, quarter.min(BLOCK_BYTES as u64), left, note)
            .map_err(|damage| follower.damaged(damage))?;
        match span {
            Some(span) if span.messages == 0 || self.append_run(index, span)? => {
                (self.rings[index].copied, self.rings[index].has_skipped) = (span.end, span.messages == 0);
            }
            _ => return self.jump(index).map(|()| true),
        }
        self.pending_since.get_or_insert_with(Instant::now);
        if self.block.len() >= BLOCK_BYTES || self.rings[index].copied - self.rings[index].written >= quarter
        {
            self.flush()?;
        }
        Ok(true)
    }

    /// Returns false if the records have been overwritten.
    fn append_run(&mut self, index: usize, span: Span) -> Result<bool> {
        let (align, start) = (self.learn_types()?, self.block.len());
        let Self { rings, block, follower, .. } = self;
        let Ring { followed, next_stamp, .. } = &mut rings[index];
        block.resize(start + size_of::<RunHeader>(), 0);
        let (mut stamps, mut from, mut last_stamp_ns) = (0, span.start, None);
        while let Some(stamp) = followed.stamps.as_ref().and_then(|list| list.find(next_stamp, from))
            && stamp.position <= span.last
            && stamps < u16::MAX
        {
            block.extend_from_slice([stamp.position, stamp.time_ns].as_bytes());
            (stamps, from, last_stamp_ns) =
                (stamps + 1, stamp.position + 1, (stamp.position == span.last).then_some(stamp.time_ns));
        }
        let padding_bytes = (span.start as usize).wrapping_sub(block.len()) % align;
        block.resize(block.len() + padding_bytes, 0);
        if !followed.tap.copy(span, block) {
            block.truncate(start);
            return Ok(false);
        }
        let now_ns = clock::monotonic_ns();
        let header = RunHeader {
            bytes: (span.end - span.start) as u32,
            messages: span.messages as u32,
            sender: followed.index as u16,
            stamps,
            sender_pid: follower.pid(followed.index),
            position: span.start,
            time_ns: now_ns.wrapping_add(self.clock_offset_ns),
            clock_offset_ns: self.clock_offset_ns,
            padding_bytes: padding_bytes as u32,
            zero: 0,
        };
        block[start..][..size_of::<RunHeader>()].copy_from_slice(header.as_bytes());
        // The time that a reader will give the last message.
        let last = &block[block.len() - (span.end - span.last) as usize..];
        let stride = last.first_chunk().map_or(0, |word| Header(u64::from_le_bytes(*word)).stride());
        let footer = footer_in(last.get(stride..).unwrap_or_default(), span.last + stride as u64);
        let last_ns =
            footer.or(last_stamp_ns).unwrap_or(now_ns).min(now_ns).wrapping_add(self.clock_offset_ns);
        (self.pending, self.recorded) = (self.pending + span.messages, self.recorded + span.messages);
        self.pending_time_ns = self.pending_time_ns.max(last_ns);
        Ok(true)
    }

    /// Makes sure that the head will have the types of the last span. Returns the alignment that they need.
    fn learn_types(&mut self) -> Result<usize> {
        let mut align = 8;
        for place in 0..self.seen_types.len() {
            let id = self.seen_types[place];
            let stored = self.writer.head.types.iter().find(|stored| stored.id == id).map(StoredType::key);
            if stored != self.follower.key_of(id) {
                // The messages in the block have the old layout.
                stored.map_or(Ok(()), |_| self.flush())?;
                self.writer.head.types.retain(|stored| stored.id != id);
                self.writer.head.types.extend(self.follower.describe(id).map(StoredType::of));
                self.writer.is_head_stale = true;
            }
            let stored = self.writer.head.types.iter().find(|stored| stored.id == id);
            align = align.max(stored.map_or(layout::ALIGN, |stored| stored.align.min(layout::ALIGN)));
        }
        Ok(align)
    }

    /// Goes on from a record that is whole, and marks the gap.
    #[cold]
    fn jump(&mut self, index: usize) -> Result<()> {
        self.flush()?;
        let (Ring { followed, copied, .. }, next) = (&self.rings[index], self.writer.sequence);
        let (sender, (position, latest)) = (followed.index, self.follower.landing(followed.index)?);
        if position <= *copied {
            return Err(self
                .follower
                .place()
                .corrupt(format_args!("ring {sender} says that it has overwritten what nobody has read")));
        }
        let messages =
            latest.map(|(sequence, _)| self.writer.head.base.wrapping_add(sequence).saturating_sub(next));
        if messages != Some(0) {
            self.write_gap(sender, messages, position - copied)?;
        }
        (self.rings[index].copied, self.rings[index].has_skipped) = (position, true);
        self.flush()
    }

    fn write_gap(&mut self, sender: usize, messages: Option<u64>, bytes: u64) -> Result<()> {
        let body = GapBody { sender: sender as u32, is_counted: messages.is_some().into(), bytes };
        let mut block = [&[0; layout::ALIGN], body.as_bytes()].concat();
        self.gaps += 1;
        self.writer.append(layout::GAP, messages.unwrap_or(0), self.writer.time_ns, &mut block)
    }

    /// Writes the block, and only then releases what it has.
    fn flush(&mut self) -> Result<()> {
        if self.pending > 0 {
            let written = self.writer.append(
                layout::MESSAGES,
                std::mem::take(&mut self.pending),
                self.pending_time_ns,
                &mut self.block,
            );
            empty_block(&mut self.block);
            written.inspect_err(|_| self.rings.iter_mut().for_each(|ring| ring.copied = ring.written))?;
        }
        self.pending_since = None;
        let mut needs_head = false;
        for ring in self.rings.iter_mut().filter(|ring| ring.written != ring.copied) {
            self.writer.head.positions.insert(ring.followed.index as u16, ring.copied);
            needs_head |= std::mem::take(&mut ring.has_skipped);
        }
        let head = if needs_head { self.writer.write_head() } else { Ok(()) };
        for ring in self.rings.iter_mut().filter(|ring| ring.written != ring.copied) {
            ring.written = ring.copied;
            self.follower.release(&ring.followed, ring.written);
        }
        head
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Recorder of {}", self.follower.place())
    }
}
