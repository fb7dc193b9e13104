//! A trainer's or a worker's ends of the lanes.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::layout::{Geometry, MAX_CAPACITY, MAX_WORKERS, control};
use crate::channel::is_worth_keeping;
use crate::message::BufferHandle;
use crate::protocol::spsc::layout::MIN_CAPACITY;
use crate::protocol::spsc::{Lane, LaneFlow, Reader, Writer};
use crate::segment::layout::{Parameters, Status};
use crate::segment::{Awaited, Kind, Peer, Place, Role, Segment, Spec};
use crate::sys::process::exit_at_once;
use crate::sys::thread::spawn_without_signals;
use crate::wait::{Deadline, EventCount, Poll, Wait, Waiter};
use crate::{Error, Message, Pool, PoolBuffer, Result};
use zerocopy::IntoBytes;

/// The room that one message takes in a lane, at most.
const RECORD_BYTES: usize = 48;
/// How long a worker may go on after its trainer has closed.
const LINGER: Duration = Duration::from_secs(10);

/// Where a loader's segment is.
pub struct Home {
    /// The segment folder.
    pub dir: PathBuf,
    /// Its name there.
    pub name: String,
    /// If the folder cannot hold it: the file that does.
    pub file: Option<File>,
}

/// What [`Link::recv`] finds. Each has the index of an end: a worker's for the trainer, and zero for a worker.
pub enum Arrival {
    /// A message.
    Buffer(usize, PoolBuffer),
    /// The process with this id has gone, and all that it sent has been received.
    Gone(usize, u32),
}

struct End {
    /// Of the other side.
    slot: usize,
    reader: Reader,
    writer: Writer<LaneFlow>,
    /// The generation of the last peer that was reported gone.
    reported: u32,
}

/// The trainer's links to all its workers, or one worker's to the trainer.
pub struct Link {
    ends: Vec<End>,
    waiter: Waiter,
    peer: Peer,
    segment: Arc<Segment>,
    geometry: Geometry,
}

impl Link {
    /// Creates the segment, with lanes for `depth` messages.
    pub fn trainer(home: Home, workers: usize, depth: usize) -> Result<Self> {
        let capacity = depth.saturating_add(2).saturating_mul(RECORD_BYTES).max(MIN_CAPACITY);
        if !(1..=MAX_WORKERS).contains(&workers) || capacity > MAX_CAPACITY {
            return Err(Error::Invalid(format!(
                "a loader has 1 to {MAX_WORKERS} workers, and prefetches up to 250,000 batches"
            )));
        }
        let geometry = Geometry { workers, capacity: capacity.next_power_of_two() };
        let mut parameters = Parameters::default();
        (parameters[0], parameters[1]) = (workers as u64, geometry.capacity as u64);
        let spec = Spec {
            version: Spec::NEWEST,
            slots: workers + 1,
            parameters,
            bytes: geometry.bytes(),
            allocated: vec![(geometry.body(), geometry.bytes() - geometry.body())],
            flags: 0,
            group_access: false,
        };
        Self::join(home, Some(&spec), 0)
    }

    /// Joins as worker `index`. From then on, this process ends when the trainer does, whatever it is busy with.
    pub fn worker(home: Home, index: usize) -> Result<Self> {
        let link = Self::join(home, None, index + 1)?;
        let event = EventCount::new(link.segment.region().word(link.geometry.body()));
        let (segment, waiter) = (link.segment.clone(), link.segment.waiter(event, Wait::Adaptive));
        spawn_without_signals("ringshard-orphan", move || end_with_trainer(&segment, waiter))
            .map_err(|cause| Error::io("start a thread", cause))?;
        Ok(link)
    }

    fn join(home: Home, spec: Option<&Spec>, slot: usize) -> Result<Self> {
        let place = Place::new(Some(&home.dir), &home.name)?;
        let segment = Arc::new(match home.file {
            Some(file) => Segment::in_file(&place, file, Kind::Loader, spec, None)?,
            None => Segment::open(place, Kind::Loader, spec, is_worth_keeping)?,
        });
        let geometry = Geometry::of(segment.header())
            .filter(|found| slot <= found.workers)
            .ok_or_else(|| segment.misfit())?;
        let role = if slot == 0 { Role::Trainer } else { Role::Worker };
        let (peer, ()) = Peer::join(&segment, role, slot..slot + 1, |_| Ok(()))?;
        let event = |slot| EventCount::new(segment.region().word(geometry.control(slot) + control::EVENT));
        let lane = |from: usize, to: usize| {
            let index = if from == 0 { 2 * (to - 1) } else { 2 * (from - 1) + 1 };
            Lane::new(&segment.region().part(geometry.lane(index), geometry.lane_bytes()), from, to)
        };
        let end = |other| {
            let reader = lane(other, slot).reader(peer.token())?;
            Ok(End {
                slot: other,
                reader,
                writer: lane(slot, other).writer(peer.token(), event(other))?,
                reported: 0,
            })
        };
        let others = if slot == 0 { 1..geometry.workers + 1 } else { 0..1 };
        let ends = others
            .map(end)
            .collect::<Result<_, crate::protocol::spsc::Damage>>()
            .map_err(|damage| segment.corrupt(damage))?;
        let waiter = segment.waiter(event(slot), Wait::Adaptive).reporting(peer.report(Awaited::Message));
        Ok(Self { ends, waiter, peer, segment, geometry })
    }

    /// Sends a buffer. It never waits, so the two sides must keep within the depth.
    pub fn send(&mut self, end: usize, pool: &Pool, buffer: PoolBuffer) -> Result<()> {
        let writer = &mut self.ends[end].writer;
        if !writer.make_room(size_of::<BufferHandle>(), 8)? {
            return Err(Error::Full { kept: 0 });
        }
        assert!(writer.write_here(BufferHandle::TYPE.id(), pool.give(buffer)?.as_bytes()));
        self.add(self.peer.slot(), control::SENT, 1);
        Ok(())
    }

    /// Waits for a message from any end, or fails with [`Error::Empty`] after `timeout`. The time counts against the
    /// end that is `awaited`.
    pub fn recv(
        &mut self,
        pool: &Pool,
        awaited: Option<usize>,
        timeout: Option<Duration>,
    ) -> Result<Arrival> {
        let (Self { ends, segment, waiter, .. }, started) = (&mut *self, Instant::now());
        waiter.admit(Deadline::Now)?;
        // The wait is long beside a spin, and the other side may need this core.
        let found = waiter.yield_until(timeout.into(), |poll| {
            if poll == Poll::Probe {
                segment.probe_unless_monitored(&(0..segment.header().slots()))?;
            }
            for (index, end) in ends.iter_mut().enumerate() {
                if let Some(arrival) = end.poll(index, segment, pool)? {
                    return Ok(Some(arrival));
                }
            }
            Ok(None)
        });
        if let Some(end) = awaited {
            self.add(self.ends[end].slot, control::AWAITED_NS, started.elapsed().as_nanos() as u64);
        }
        let arrival = found?.ok_or(Error::Empty)?;
        if let (Arrival::Buffer(end, _), 0) = (&arrival, self.peer.slot()) {
            self.add(end + 1, control::RECEIVED, 1);
        }
        Ok(arrival)
    }

    /// Adds to a count that has one writer, and that only inspectors read.
    fn add(&self, slot: usize, field: usize, amount: u64) {
        let count = self.segment.region().atomic(self.geometry.control(slot) + field);
        count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

impl End {
    fn poll(&mut self, index: usize, segment: &Segment, pool: &Pool) -> Result<Option<Arrival>> {
        // Loaded first, since what a peer sent before it went still counts.
        let state = segment.state(self.slot);
        let is_gone = matches!(state.status(), Status::Dead | Status::Closed);
        // A trainer that has gone wants its tasks done no more.
        while !(is_gone && self.slot == 0)
            && let Some(record) = self.reader.seek().map_err(|damage| segment.corrupt(damage))?
        {
            let handle = self.reader.take::<BufferHandle>(record);
            // A predecessor may have taken it just before it died.
            if let Some(buffer) =
                pool.try_take(&*handle.ok_or_else(|| segment.corrupt("a message is no handle"))?)?
            {
                return Ok(Some(Arrival::Buffer(index, buffer)));
            }
        }
        if !is_gone || self.reported == state.generation() {
            return Ok(None);
        }
        self.reported = state.generation();
        Ok(Some(Arrival::Gone(index, segment.describe(self.slot).pid)))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.segment.origin().is_here() {
            self.peer.close();
            for slot in self.ends.iter().map(|end| end.slot) {
                EventCount::new(self.segment.region().word(self.geometry.control(slot) + control::EVENT))
                    .wake_all();
            }
        }
    }
}

fn end_with_trainer(segment: &Segment, mut waiter: Waiter) {
    let gone = waiter.yield_until(Deadline::Never, |_| {
        segment.probe_unless_monitored(&(0..1))?;
        Ok(Some(segment.state(0).status()).filter(|status| *status != Status::Attached))
    });
    match gone {
        Ok(Some(Status::Closed)) => std::thread::sleep(LINGER),
        Ok(_) => {}
        Err(_) => return,
    }
    // No worker closes after this, so none would be the last to. The name is this loader's alone.
    if segment.is_named() {
        let _ = std::fs::remove_file(segment.place().path());
    }
    exit_at_once(1);
}
