//! Sending a recording into a channel.

use std::time::{Duration, Instant};

use super::reader::Step;
use super::{Entry, Recording};
use crate::message::BufferHandle;
use crate::wait::Deadline;
use crate::{Error, Result, Sender};

/// A sleep may overshoot, so this much of each wait is spun.
const SPIN: Duration = Duration::from_micros(150);

/// Sends a [`Recording`]'s messages, from where that is, with their types and in their order.
///
/// ```
/// use ringshard::recording::{Recorder, Recording, Replay};
///
/// # let folder = tempfile::tempdir()?;
/// # ringshard::Queue::named("doc-replayed").sender()?.send(&7_u32)?;
/// # Recorder::named("doc-replayed").attach(&folder)?.run()?;
/// # drop(ringshard::Queue::named("doc-replayed").receiver()?.recv::<u32>()?);
/// let queue = ringshard::Queue::named("doc-replay");
/// let mut recording = Recording::open(&folder)?;
/// Replay::new().speed(2.0).run(&mut recording, &mut queue.sender()?, |fault| eprintln!("{fault:?}"))?;
/// assert_eq!(*queue.receiver()?.recv::<u32>()?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Replay {
    speed: f64,
    last_sequence: u64,
    last_time_ns: u64,
}

impl Default for Replay {
    fn default() -> Self {
        Self { speed: 1.0, last_sequence: u64::MAX, last_time_ns: u64::MAX }
    }
}

impl Replay {
    /// To the end, at the recorded pace.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many times as fast as it was recorded. Infinity is flat out.
    pub fn speed(self, factor: f64) -> Self {
        Self { speed: factor, ..self }
    }

    /// Ends with the message that has this sequence.
    pub fn to_sequence(self, last: u64) -> Self {
        Self { last_sequence: last, ..self }
    }

    /// Ends with the last message at or before this time, in nanoseconds since 1970.
    pub fn to_time(self, last_ns: u64) -> Self {
        Self { last_time_ns: last_ns, ..self }
    }

    /// Returns how many messages it sent. `on_fault` hears of each gap and damaged place.
    pub fn run(
        self,
        recording: &mut Recording,
        sender: &mut Sender,
        mut on_fault: impl FnMut(Entry<'_>),
    ) -> Result<u64> {
        if self.speed.is_nan() || self.speed <= 0.0 {
            return Err(Error::Invalid(format!("a speed is above zero, and cannot be {}", self.speed)));
        }
        let (mut sent, mut start, mut paced_ns, mut checked) = (0, None, 0, 0);
        while let Some(step) = recording.advance()? {
            let place = match step {
                Step::Message(place) => place,
                Step::Gap(gap) if gap.sequence > self.last_sequence => break,
                Step::Gap(gap) => {
                    on_fault(Entry::Gap(gap));
                    continue;
                }
                Step::Damage(damage) => {
                    on_fault(Entry::Damage(damage));
                    continue;
                }
            };
            let message = recording.message(place);
            if message.sequence > self.last_sequence || message.time_ns > self.last_time_ns {
                break;
            }
            let layout = message.of_type().map(|known| &known.0);
            if let Some(layout) = layout.filter(|layout| layout.key != checked) {
                if BufferHandle::is_in(&layout.text) {
                    return Err(Error::Invalid(
                        "this recording has handles of a pool's buffers, and not the buffers".into(),
                    ));
                }
                checked = layout.key;
            }
            if self.speed.is_finite() && message.time_ns != paced_ns {
                let (first_ns, began) = *start.get_or_insert_with(|| (message.time_ns, Instant::now()));
                let seconds = message.time_ns.saturating_sub(first_ns) as f64 / 1e9 / self.speed;
                pause(sender, began, Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))?;
                paced_ns = message.time_ns;
            }
            let (id, align) = (message.type_id, sender.adopt_described(message.type_id, layout)?);
            let mut send = |payload: &[u8]| sender.write_forwarded(id, payload, align, Deadline::Never);
            send(message.payload)?;
            sent += 1 + recording.visit_alike(place, self.last_sequence, send)?;
        }
        Ok(sent)
    }
}

/// Waits until `due` after `began`, unless the sender is cancelled.
fn pause(sender: &mut Sender, began: Instant, due: Duration) -> Result<()> {
    while let Some(left) = due.checked_sub(began.elapsed()) {
        match left.checked_sub(SPIN) {
            Some(sleep) => sender.rest(sleep)?,
            None => std::hint::spin_loop(),
        }
    }
    Ok(())
}
