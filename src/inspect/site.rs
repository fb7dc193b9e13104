//! Where a ring lies in a file, and reading its positions.

use super::Inspector;
use crate::Result;
use crate::message::record::{Header, PADDING};
use crate::protocol::broadcast::layout as broadcast;
use crate::protocol::broadcast::layout::Latest;
use crate::protocol::spsc::layout::{MAX_POSITION, lane};

/// Where a ring lies in the file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Site {
    pub data: usize,
    pub capacity: usize,
    /// A broadcast's control, or else a lane's trailer.
    pub control: usize,
    pub is_broadcast: bool,
    /// Agrona's readers zero what they release.
    pub is_wiped: bool,
    /// Agrona's writers move the tail before they commit.
    pub has_early_tail: bool,
    pub task_states: Option<usize>,
}

impl Site {
    /// A lane that only ringshard uses.
    pub fn lane(data: usize, capacity: usize) -> Self {
        let control = data + capacity;
        Self {
            data,
            capacity,
            control,
            is_broadcast: false,
            is_wiped: false,
            has_early_tail: false,
            task_states: None,
        }
    }

    /// The bytes that a lane's reader has yet to release.
    pub fn lag(&self, file: &Inspector) -> Result<u64> {
        self.check_head(file)?;
        let (tail, _) = self.tail(file)?;
        self.check_lag(file, tail.saturating_sub(self.position(file, self.control + lane::CURSOR)?))
    }

    pub fn check_lag(&self, file: &Inspector, bytes: u64) -> Result<u64> {
        if bytes <= self.capacity as u64 {
            return Ok(bytes);
        }
        let offset = self.control + lane::TAIL;
        Err(file.corrupt(format_args!("the tail at offset {offset} is over a ring ahead of the head")))
    }

    pub fn offset(&self, position: u64) -> usize {
        self.data + position as usize % self.capacity
    }

    pub fn position(&self, file: &Inspector, offset: usize) -> Result<u64> {
        match file.read::<u64>(offset)? {
            position if position.is_multiple_of(8) && position < MAX_POSITION => Ok(position),
            position => Err(file.corrupt(format_args!("{position} at offset {offset} cannot be a position"))),
        }
    }

    /// What lies before this position may have been overwritten by now.
    pub fn intact_from(&self, file: &Inspector) -> Result<u64> {
        if self.is_broadcast {
            return Ok(self
                .position(file, self.control + broadcast::TAIL_INTENT)?
                .saturating_sub(self.capacity as u64));
        }
        self.position(file, self.control + if self.is_wiped { lane::CURSOR } else { lane::HEAD_CACHE })
    }

    pub fn latest(&self, file: &Inspector) -> Result<Latest> {
        let tail_intent = self.position(file, self.control + broadcast::TAIL_INTENT)?;
        let mark = Latest::unpack(
            file.read(self.control + broadcast::LATEST)?,
            tail_intent,
            file.read(self.control + broadcast::SENT)?,
        );
        if mark.position < MAX_POSITION {
            Ok(mark)
        } else {
            Err(file.corrupt(format_args!("the mark at offset {} is no position", self.control)))
        }
    }

    /// Where the committed records end, and whether a claim is open there.
    pub fn tail(&self, file: &Inspector) -> Result<(u64, bool)> {
        let mut tail = if self.is_broadcast {
            self.latest(file)?.position
        } else {
            self.position(file, self.control + lane::TAIL)?
        };
        if self.has_early_tail {
            let head = self.position(file, self.control + lane::CURSOR)?;
            if head < tail && !Header(file.read(self.offset(head))?).is_ready() {
                return Ok((head, true));
            }
        }
        // Both are hints, which a message or two and their padding may have passed.
        for _ in 0..6 {
            let header = Header(file.read(self.offset(tail))?);
            if !header.is_ready()
                || !header.is_valid(self.data + self.capacity - self.offset(tail))
                || self.intact_from(file)? > tail
            {
                return Ok((tail, header.length() < 0 && header.type_id() != PADDING));
            }
            tail += header.stride() as u64;
        }
        Ok((tail, false))
    }

    /// A lane's head lies between its cache and the tail. Peers move on, so they are read in that order.
    pub fn check_head(&self, file: &Inspector) -> Result<()> {
        let (cache, offset) = (self.intact_from(file)?, self.control + lane::CURSOR);
        let head = self.position(file, offset)?;
        // The tail's word leaves out the latest message and padding.
        let most = self.position(file, self.control + lane::TAIL)? + 4 * self.capacity as u64;
        if (cache..=most).contains(&head) {
            return Ok(());
        }
        Err(file
            .corrupt(format_args!("the head at offset {offset} is behind its cache, or ahead of the tail")))
    }
}
