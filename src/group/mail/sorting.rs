//! The messages from one rank that have come before they were asked for: MPI's queue of unexpected messages.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use zerocopy::FromZeros;

use super::stream::{Part, Streams};
use crate::group::layout::PartHeader;
use crate::{Error, Result};

pub(super) struct Letter {
    pub header: PartHeader,
    /// As much as has been taken from the stream.
    pub data: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Unexpected {
    /// By tag, oldest first. No list is empty.
    whole: HashMap<u64, VecDeque<Letter>>,
    /// The newest message, while a part of it is still in the stream.
    pub arriving: Option<Letter>,
}

impl Unexpected {
    /// The header of the oldest message with this tag. Only those before it are copied out of the stream.
    pub fn find(&mut self, streams: &mut Streams, from: usize, tag: u64) -> Result<Option<PartHeader>> {
        if let Some(letters) = self.whole.get(&tag) {
            return Ok(Some(letters[0].header));
        }
        loop {
            if let Some(letter) = self.arriving.as_ref().filter(|letter| letter.header.tag == tag) {
                return Ok(Some(letter.header));
            }
            let Some(part) = streams.peek(from)? else { return Ok(None) };
            let letter = self.arriving.get_or_insert(Letter { header: part.header, data: Vec::new() });
            if letter.header.tag != tag && letter.extend(streams, from, part)? {
                self.whole.entry(letter.header.tag).or_default().extend(self.arriving.take());
            }
        }
    }

    /// Removes the oldest whole message with this tag.
    pub fn take_whole(&mut self, tag: u64) -> Option<Letter> {
        let Entry::Occupied(mut letters) = self.whole.entry(tag) else { return None };
        if letters.get().len() == 1 { letters.remove().pop_front() } else { letters.get_mut().pop_front() }
    }
}

impl Letter {
    /// Takes its next part. Returns whether it is whole now.
    fn extend(&mut self, streams: &mut Streams, from: usize, part: Part) -> Result<bool> {
        let start = self.data.len();
        let end = end_of(streams, &part, start, self.header.bytes as usize)?;
        u8::extend_vec_zeroed(&mut self.data, end - start).map_err(|_| {
            Error::no_space(format!("this process has no memory for {end} bytes from rank {from}"))
        })?;
        streams.take(from, part, &mut self.data[start..]).inspect_err(|_| self.data.truncate(start))?;
        Ok(end as u64 == self.header.bytes)
    }
}

/// Where a part that goes on from `start` ends, in a message of `total` bytes.
pub(super) fn end_of(streams: &Streams, part: &Part, start: usize, total: usize) -> Result<usize> {
    let end = start.checked_add(part.bytes).filter(|end| *end <= total);
    end.ok_or_else(|| streams.members.segment.corrupt("a part of a message does not fit the whole"))
}
