//! Copies records out of a ring that may be live. The writer says how far it may overwrite before it
//! does, so a copy counts only if that, read afterwards, shows it to be whole.

use zerocopy::{FromBytes, IntoBytes};

use super::site::Site;
use super::{Inspector, Ring};
use crate::Result;
use crate::message::record::{HEADER_BYTES, Header, PADDING};
use crate::protocol::claims::layout::{TASK_SPAN, TaskState};

/// How much is read at a time, unless one record is larger.
const BLOCK_BYTES: u64 = 256 << 10;
/// How often a read that was lapped starts again from the tail.
const TRIES: usize = 8;

/// A copy of a message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// Where it starts in its ring.
    pub position: u64,
    /// Its type id.
    pub type_id: i32,
    /// Its bytes.
    pub payload: Vec<u8>,
    /// On a work queue, how often it has been delivered; or nothing, once it is acknowledged.
    pub deliveries: Option<u32>,
}

/// What one [`Tap::read`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    /// The bytes that were overwritten before they could be read.
    pub missed_bytes: u64,
    /// Whole messages, in order.
    pub records: Vec<Record>,
}

/// Reads a ring's records without consuming them. The [module](super) has an example.
#[derive(Debug)]
pub struct Tap<'a> {
    file: &'a Inspector,
    site: Site,
    next: u64,
}

impl Inspector {
    /// A tap at the first record that some receiver has not released.
    pub fn tap(&self, ring: &Ring) -> Tap<'_> {
        self.tap_at(ring, ring.tail - ring.fill_bytes())
    }

    /// A tap at `position`, where a record starts, such as 0 or an earlier tail.
    pub fn tap_at(&self, ring: &Ring, position: u64) -> Tap<'_> {
        Tap { file: self, site: ring.site, next: position }
    }

    /// Checks the unread records of a ring, and counts them.
    pub fn count_unread(&self, ring: &Ring) -> Result<u64> {
        let (mut tap, mut count) = (self.tap(ring), 0);
        while tap.next < ring.tail {
            let before = tap.next;
            tap.advance(|position, _, _, deliveries| {
                count += u64::from(position < ring.tail && deliveries.is_some())
            })?;
            if tap.next == before {
                break;
            }
        }
        Ok(count)
    }
}

impl Tap<'_> {
    /// Where the next record starts.
    pub fn position(&self) -> u64 {
        self.next
    }

    /// The next few records. If the position has not moved, there were none.
    pub fn read(&mut self) -> Result<Batch> {
        let mut batch = Batch::default();
        for _ in 0..TRIES {
            let missed_bytes = self.advance(|position, type_id, payload, deliveries| {
                batch.records.push(Record { position, type_id, payload: payload.to_vec(), deliveries })
            })?;
            batch.missed_bytes += missed_bytes;
            if missed_bytes == 0 {
                break;
            }
        }
        Ok(batch)
    }

    /// Visits the fields of each [`Record`] in one block, or else returns the bytes that it missed.
    fn advance(&mut self, mut visit: impl FnMut(u64, i32, &[u8], Option<u32>)) -> Result<u64> {
        let Self { file, site, next: start } = *self;
        let ((tail, _), offset) = (site.tail(file)?, site.offset(start));
        if tail <= start {
            return Ok(0);
        }
        let available = (tail - start).min((site.data + site.capacity - offset) as u64);
        let first = Some(Header(file.read(offset)?)).filter(|first| first.is_valid(available as usize));
        let wanted = BLOCK_BYTES.max(first.map_or(0, |first| first.stride() as u64));
        let mut block = vec![0; available.min(wanted) as usize];
        file.read_into(offset, &mut block)?;
        let first_ticket = (offset - site.data) / TASK_SPAN;
        let mut task_states = Vec::<u64>::new();
        if let Some(all) = site.task_states {
            task_states.resize((offset - site.data + block.len()).div_ceil(TASK_SPAN) - first_ticket, 0);
            file.read_into(all + 8 * first_ticket, task_states.as_mut_bytes())?;
        }
        if site.intact_from(file)? > start {
            self.next = tail;
            return Ok(tail - start);
        }

        let mut rest = block.as_slice();
        while let Ok((word, body)) = u64::read_from_prefix(rest) {
            let (header, position) = (Header(word), self.next);
            if site.has_early_tail && !header.is_ready() {
                break;
            }
            if !header.is_ready() || !header.is_valid((start + available - position) as usize) {
                let (offset, length, id) = (site.offset(position), header.length(), header.type_id());
                if position > start {
                    break;
                }
                return Err(file.corrupt(format_args!(
                    "the record at offset {offset} has length {length} and type {id}"
                )));
            }
            let Some(after) = body.get(header.stride() - HEADER_BYTES..) else { break };
            if header.type_id() != PADDING {
                let state = task_states.get(position as usize % site.capacity / TASK_SPAN - first_ticket);
                let deliveries = match state.copied().map(TaskState::unpack) {
                    Some(TaskState::Done(done)) if done >= position => None,
                    Some(TaskState::Taken { deliveries, .. }) => Some(deliveries.into()),
                    _ => Some(0),
                };
                visit(position, header.type_id(), &body[..header.payload_bytes()], deliveries);
            }
            (self.next, rest) = (position + header.stride() as u64, after);
        }
        Ok(0)
    }
}
