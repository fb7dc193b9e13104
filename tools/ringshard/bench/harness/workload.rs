//! What the processes of a case do, on any transport.

use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::case::{Case, Kind, Measure, Part};
use super::sys::now_ns;

/// The size that is a constant in the compiled loops, as a user's message type would be.
pub const SMALL: usize = 32;
/// The most messages that one call receives.
const BATCH: usize = 1024;

/// One process's ends of a transport. The other side sees the end when it is dropped.
pub trait Link {
    /// Sends `size` bytes that [`fill`] makes from `number`.
    fn send(&mut self, size: usize, number: u64) -> Result<()>;

    /// Waits for a message, and visits it and up to `max - 1` more. Returns false at the end.
    fn recv(&mut self, size: usize, max: usize, visit: impl FnMut(&[u8])) -> Result<bool>;
}

/// Counts up from `number` in words, so that every byte depends on both the message and its place.
#[inline(always)]
pub fn fill(payload: &mut [u8], number: u64) {
    let (words, rest) = payload.as_chunks_mut();
    words
        .iter_mut()
        .enumerate()
        .for_each(|(index, word)| *word = number.wrapping_add(index as u64).to_le_bytes());
    rest.fill(number as u8);
}

/// The payload's number, and bits that are all zero if it is what [`fill`] made.
#[inline(always)]
pub fn read(payload: &[u8], size: usize) -> (u64, u64) {
    if payload.len() != size {
        return (0, 1);
    }
    let (words, rest) = payload[..size].as_chunks();
    let number = u64::from_le_bytes(words[0]);
    let differences = words
        .iter()
        .enumerate()
        .map(|(index, word)| u64::from_le_bytes(*word) ^ number.wrapping_add(index as u64));
    (
        number,
        differences
            .chain(rest.iter().map(|&byte| u64::from(byte ^ number as u8)))
            .fold(0, |all, one| all | one),
    )
}

/// From 1 ns to 1,000 s, to three digits.
pub fn histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, 1_000_000_000_000, 3).expect("the bounds are valid")
}

/// What one process saw.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Nanoseconds, each with its count.
    pub latencies: Vec<(u64, u64)>,
    pub messages_per_s: f64,
    /// The count and the wrapping sum of the numbers sent, less those received one way.
    pub balance: (u64, u64),
}

impl Outcome {
    pub fn of(latencies: &Histogram<u64>) -> Self {
        let latencies =
            latencies.iter_recorded().map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value()));
        Self { latencies: latencies.collect(), ..Self::default() }
    }
}

pub fn play(case: &Case, part: Part, mut link: impl Link) -> Result<Outcome> {
    if case.size == SMALL {
        play_sized::<true>(case, part, &mut link)
    } else {
        play_sized::<false>(case, part, &mut link)
    }
}

fn play_sized<const IS_SMALL: bool>(case: &Case, part: Part, link: &mut impl Link) -> Result<Outcome> {
    match (case.measure, part) {
        (Measure::Throughput, Part::Sender(index)) => produce::<IS_SMALL>(case, index, link),
        (Measure::Throughput, Part::Receiver(_)) => consume::<IS_SMALL>(case, link),
        (Measure::RoundTrip { rate }, Part::Sender(_)) => ping::<IS_SMALL>(case, rate, link),
        (Measure::OneWay { rate }, Part::Sender(_)) => ping::<IS_SMALL>(case, Some(rate), link),
        (_, Part::Receiver(_)) => pong::<IS_SMALL>(case, case.echoes(part), link),
    }
}

#[inline(always)]
fn size<const IS_SMALL: bool>(case: &Case) -> usize {
    if IS_SMALL { SMALL } else { case.size }
}

/// When the warm-up and the whole pass end, if they start now.
fn schedule(case: &Case) -> (u64, u64) {
    let warm = now_ns() + case.warm_up.as_nanos() as u64;
    (warm, warm + case.duration.as_nanos() as u64)
}

/// Each message's number is the time at which it was due. A stall makes the later ones late too.
#[inline(never)]
fn ping<const IS_SMALL: bool>(case: &Case, rate: Option<f64>, link: &mut impl Link) -> Result<Outcome> {
    /// More than a sleep overshoots by.
    const EARLY_NS: u64 = 500_000;
    let (size, mut latencies, (warm, end)) = (size::<IS_SMALL>(case), histogram(), schedule(case));
    let (start, echoes) = (now_ns(), case.echoes(Part::Sender(0)));
    let mut now = start;
    for index in 1_u64.. {
        let due = rate.map_or(now, |rate| start + (index as f64 * 1e9 / rate) as u64);
        while now < due {
            if due - now > 2 * EARLY_NS {
                std::thread::sleep(Duration::from_nanos(due - now - EARLY_NS));
            }
            now = now_ns();
        }
        link.send(size, due)?;
        if echoes {
            let mut echo = (0, 1);
            link.recv(size, 1, |payload| echo = read(payload, size))?;
            ensure!(echo == (due, 0), "an echo differs from what was sent");
        }
        now = now_ns();
        if due >= warm {
            latencies.saturating_record(now - due);
            // Above the rate that the transport can carry, this leaves the backlog unsent.
            if now >= end {
                break;
            }
        }
    }
    Ok(if echoes { Outcome::of(&latencies) } else { Outcome::default() })
}

#[inline(never)]
fn pong<const IS_SMALL: bool>(case: &Case, echoes: bool, link: &mut impl Link) -> Result<Outcome> {
    let (size, mut latencies, mut first) = (size::<IS_SMALL>(case), histogram(), None);
    let mut message = (0, 1);
    while link.recv(size, 1, |payload| message = read(payload, size))? {
        let (due, damage) = message;
        ensure!(damage == 0, "a payload differs from what was sent");
        if echoes {
            link.send(size, due)?;
        } else if let Measure::OneWay { .. } = case.measure {
            let latency = now_ns() - due;
            if u128::from(due - *first.get_or_insert(due)) >= case.warm_up.as_nanos() / 2 {
                latencies.saturating_record(latency);
            }
        }
    }
    Ok(Outcome::of(&latencies))
}

/// How many messages pass between two readings of the clock.
fn stretch(case: &Case) -> u64 {
    ((1 << 20) / case.size as u64).clamp(1, 4096)
}

#[inline(never)]
fn produce<const IS_SMALL: bool>(case: &Case, index: usize, link: &mut impl Link) -> Result<Outcome> {
    let (size, stretch, (warm, end)) = (size::<IS_SMALL>(case), stretch(case), schedule(case));
    let (first, mut count, mut warm_stretches) = ((index as u64) << 48, 0, 0);
    loop {
        for number in first + count..first + count + stretch {
            link.send(size, number)?;
        }
        let now = now_ns();
        (count, warm_stretches) = (count + stretch, warm_stretches + usize::from(now >= warm));
        if now >= end && warm_stretches > 4 * case.receivers {
            break;
        }
    }
    let sum = (u128::from(count) * u128::from(2 * first + count - 1) / 2) as u64;
    let copies = if case.kind == Kind::Broadcast { case.receivers as u64 } else { 1 };
    Ok(Outcome { balance: (count * copies, sum.wrapping_mul(copies)), ..Outcome::default() })
}

#[inline(never)]
fn consume<const IS_SMALL: bool>(case: &Case, link: &mut impl Link) -> Result<Outcome> {
    let (size, stretch) = (size::<IS_SMALL>(case), stretch(case));
    let is_in_order = case.senders == 1 && (case.receivers == 1 || case.kind == Kind::Broadcast);
    let (mut count, mut sum, mut damage, mut disorder) = (0_u64, 0_u64, 0, 0);
    // The time and the count at the first reading after the warm-up, and at the last.
    let (mut warm, mut first, mut last) = (None, None, (0, 0));
    while link.recv(size, BATCH.min(stretch as usize), |payload| {
        // The size stays a constant even where a peer calls this through a pointer.
        let (number, wrong) = read(payload, if IS_SMALL { SMALL } else { size });
        (damage, disorder) = (damage | wrong, disorder | number ^ count);
        (count, sum) = (count + 1, sum.wrapping_add(number));
    })? {
        if count - last.1 >= stretch {
            last = (now_ns(), count);
            if last.0 >= *warm.get_or_insert(last.0 + case.warm_up.as_nanos() as u64 / 2) {
                first.get_or_insert(last);
            }
        }
    }
    ensure!(damage == 0, "a payload differs from what was sent");
    ensure!(disorder == 0 || !is_in_order, "messages came out of order");
    let first = first.unwrap_or(last);
    let messages_per_s = (last.1 - first.1) as f64 * 1e9 / (last.0 - first.0).max(1) as f64;
    Ok(Outcome { messages_per_s, balance: (count.wrapping_neg(), sum.wrapping_neg()), ..Outcome::default() })
}

#[test]
fn every_damaged_byte_is_noticed() {
    for size in [16, 32, 45] {
        let mut payload = vec![0; size];
        fill(&mut payload, 77);
        assert_eq!(read(&payload, size), (77, 0));
        for index in 0..size {
            payload[index] ^= 1;
            assert_ne!(read(&payload, size).1, 0);
            payload[index] ^= 1;
        }
    }
}
