//! A receiver's backlog: a recording, and then what the ring has beyond it.
//!
//! A lossless recorder releases only what it has written. So whatever the ring has overwritten is in the files, and a reader that is lapped in the
//! ring goes back to them. It never waits for the recorder, which need not even be running.

use std::ops::Range;

use super::Recording;
use super::reader::{Place, Step};
use crate::channel::backlog::{Backlog, Past};
use crate::channel::follower::{Followed, Follower};
use crate::message::record::{HEADER_BYTES, Header, MAX_ALIGN, PADDING};
use crate::{Broadcast, Error, Receiver, Result};

const COPY_BYTES: u64 = 64 << 10;

impl Recording {
    /// Attaches a receiver to the recorded broadcast, which gets every message from this sequence on exactly once: first from the
    /// recording, and then live. It holds the sender back only once it has caught up.
    ///
    /// Where the recording has a gap or damage, a call fails once with [`Error::Corrupt`], and [`Receiver::missed`] counts what is lost. A lossy
    /// receiver only counts.
    ///
    /// ```
    /// use ringshard::recording::{Recorder, Recording};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let prices = ringshard::Broadcast::named("doc-catch-up");
    /// let mut feed = prices.sender()?;
    /// let mut recorder = Recorder::named("doc-catch-up").count(2).attach(&folder)?;
    /// (0..3_u64).try_for_each(|price| feed.send(&price))?;
    /// recorder.run()?;
    ///
    /// let mut strategy = Recording::open(&folder)?.catch_up(&prices, 1)?;
    /// feed.send(&3_u64)?;
    /// for price in 1..4 {
    ///     assert_eq!(*strategy.recv::<u64>()?, price);
    /// }
    /// assert_eq!(strategy.sequence(), Some(4));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn catch_up(mut self, broadcast: &Broadcast, sequence: u64) -> Result<Receiver> {
        let summary = self.summary()?;
        if sequence < summary.sequences.start {
            let first = summary.sequences.start;
            return Err(Error::Invalid(format!(
                "the recording starts at sequence {first}, after {sequence}"
            )));
        }
        self.seek_sequence(sequence)?;
        broadcast.receiver_after(summary.capacity.max(1 << 20).next_power_of_two().min(1 << 30), |follower| {
            if (summary.kind.as_str(), summary.channel.as_str()) != ("broadcast", follower.place().name()) {
                let (kind, channel) = (summary.kind.escape_debug(), &summary.channel);
                return Err(follower
                    .place()
                    .mismatch(format_args!("is not the {kind} {channel:?} that was recorded")));
            }
            let (copy, ring) = (Vec::new(), None);
            Ok(Box::new(FromRecording {
                recording: self,
                follower,
                ring,
                sequence,
                next: None,
                bridge: None,
                base: 0,
                copy,
                left: 0..0,
            }))
        })
    }
}

/// What has been peeked at.
#[derive(Clone, Copy)]
enum Next {
    InFile(Place),
    /// At the start of what is left of the copy.
    InRing(Header),
    UncountedGap,
}

struct FromRecording {
    recording: Recording,
    follower: Follower,
    ring: Option<Followed>,
    /// That of the next message to give.
    sequence: u64,
    next: Option<Next>,
    /// Once the recording is exhausted: the position in the ring after the copy, and the sequence of the copy's next message.
    bridge: Option<(u64, u64)>,
    base: u64,
    copy: Vec<u8>,
    left: Range<usize>,
}

// It is consistent between calls, and a `Receiver` is unwind safe.
impl std::panic::UnwindSafe for FromRecording {}
impl std::panic::RefUnwindSafe for FromRecording {}

impl FromRecording {
    /// The recording's next message or gap from the wanted sequence on.
    fn next_in_file(&mut self) -> Result<Option<Next>> {
        while let Some(step) = self.recording.advance()? {
            match step {
                Step::Message(place) if place.sequence >= self.sequence => {
                    return Ok(Some(Next::InFile(place)));
                }
                Step::Gap(gap) if gap.messages.is_none() && gap.sequence >= self.sequence => {
                    return Ok(Some(Next::UncountedGap));
                }
                // What is lost shows in the sequences.
                _ => {}
            }
        }
        Ok(None)
    }

    fn next_in_copy(&mut self) -> Option<Next> {
        let (_, sequence) = self.bridge.as_mut()?;
        loop {
            let rest = self.copy.get(self.left.clone())?;
            let header = Some(Header(u64::from_le_bytes(*rest.first_chunk()?)))
                .filter(|header| header.is_valid(rest.len()))?;
            if header.type_id() != PADDING && *sequence >= self.sequence {
                return Some(Next::InRing(header));
            }
            *sequence += u64::from(header.type_id() != PADDING);
            self.left.start += header.stride();
        }
    }

    /// Where the recording ends, in the live ring. If that is another segment, it is at its start.
    fn end_of_recording(&mut self) -> (u64, u64) {
        let (head, sequence) = (&self.recording.head, self.recording.sequence.unwrap_or(0));
        let is_same = head.segment == self.follower.id();
        self.base = if is_same { head.base } else { sequence };
        (head.positions.get(&0).copied().filter(|_| is_same).unwrap_or(0), sequence)
    }

    /// Copies more of the ring. Returns whether there was any, or nothing if it has been overwritten.
    fn copy_from(&mut self, (position, sequence): (u64, u64)) -> Result<Option<bool>> {
        if self.ring.is_none() {
            self.ring = self.follower.new_rings()?.pop();
        }
        self.bridge = Some((position, sequence));
        let Some(Followed { tap, .. }) = &self.ring else { return Ok(Some(false)) };
        let span =
            tap.scan(position, COPY_BYTES, u64::MAX, drop).map_err(|damage| self.follower.damaged(damage))?;
        self.copy.clear();
        let Some(span) = span.filter(|span| tap.copy(*span, &mut self.copy)) else { return Ok(None) };
        (self.bridge, self.left) = (Some((span.end, sequence)), 0..self.copy.len());
        Ok(Some(span.messages > 0))
    }

    fn find(&mut self) -> Result<Option<Next>> {
        // The last place that was found to be overwritten. If the recording still ends there afterwards, messages are lost.
        let mut lapped_at = None;
        loop {
            if let Some(next) = self.next_in_copy() {
                return Ok(Some(next));
            }
            let start = match self.bridge {
                Some(bridge) => bridge,
                None => match self.next_in_file()? {
                    None => self.end_of_recording(),
                    next => return Ok(next),
                },
            };
            match self.copy_from(start)? {
                Some(true) => {}
                Some(false) => return Ok(None),
                None if lapped_at.replace(start) != Some(start) => self.bridge = None,
                None => {
                    let (position, latest) = self.follower.landing(0)?;
                    (self.bridge, lapped_at) =
                        (Some((position, self.base + latest.unwrap_or_default().0)), None);
                }
            }
        }
    }

    /// The sequence of what has been peeked at.
    fn found_sequence(&self) -> u64 {
        match (self.next, self.bridge) {
            (Some(Next::InFile(place)), _) => place.sequence,
            (Some(Next::InRing(_)) | None, Some((_, sequence))) => sequence,
            _ => self.sequence,
        }
    }
}

impl Backlog for FromRecording {
    fn peek(&mut self) -> Result<Past<'_>> {
        if self.next.is_none() {
            self.next = self.find()?;
        }
        Ok(match self.next {
            _ if self.found_sequence() > self.sequence => {
                Past::Gap(Some(self.found_sequence() - self.sequence))
            }
            None => Past::CaughtUp,
            Some(Next::UncountedGap) => Past::Gap(None),
            Some(Next::InFile(place)) => {
                let message = self.recording.message(place);
                let layout = message.of_type().map(|known| &known.0);
                Past::Message {
                    type_id: message.type_id,
                    layout,
                    align: layout.map_or(1, |layout| layout.align),
                    payload: message.payload,
                }
            }
            Some(Next::InRing(header)) => {
                let (start, end) =
                    (self.left.start + HEADER_BYTES, self.bridge.map_or(0, |bridge| bridge.0) as usize);
                let align = 1 << (end.wrapping_sub(self.copy.len() - start) | MAX_ALIGN).trailing_zeros();
                Past::Message {
                    type_id: header.type_id(),
                    layout: None,
                    align,
                    payload: &self.copy[start..][..header.payload_bytes()],
                }
            }
        })
    }

    fn pass(&mut self) {
        if self.found_sequence() > self.sequence {
            self.sequence = self.found_sequence();
        } else if let Some(Next::InFile(_) | Next::InRing(_)) = self.next.take() {
            self.sequence += 1;
        }
    }

    fn sequence(&self) -> u64 {
        self.sequence
    }

    fn base(&self) -> u64 {
        self.base
    }
}
