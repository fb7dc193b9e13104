//! The lanes from a served table's workers to one shard.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::shared::SharedState;
use crate::protocol::spsc::{Reader, Record};
use crate::segment::{Since, SlotToken, Types, Watch};
use crate::wait::{Deadline, Poll, Waiter};
use crate::{Error, Result};

pub(super) struct Delivery<'a> {
    /// With the position, this tells the frame from every other.
    pub worker: u64,
    pub position: u64,
    pub type_id: i32,
    pub payload: &'a [u8],
}

struct Connection {
    slot: usize,
    reader: Reader,
    /// Once the shard is stopping: all that was committed by then lies before this position.
    limit: u64,
}

struct Lanes<'a> {
    shared: SharedState,
    token: &'a SlotToken,
    shard: usize,
    /// By slot. A lane that is cut off has none.
    connections: Vec<Connection>,
    /// The first slot to look at.
    turn: usize,
    watch: Watch,
}

pub(super) struct Inbox<'a> {
    shard: usize,
    lanes: Lanes<'a>,
    waiter: Waiter,
    types: Types,
    is_stopping: bool,
}

impl Lanes<'_> {
    fn connect(&mut self) {
        let Self { shared, token, shard, connections, .. } = self;
        for slot in shared.workers_seen().filter(|slot| shared.refusal(*slot, *shard).is_none()) {
            let Err(index) = connections.binary_search_by_key(&slot, |connection| connection.slot) else {
                continue;
            };
            shared.lane_memory(slot, *shard).prefault();
            match shared.lane(slot, *shard).reader(token) {
                Ok(reader) => connections.insert(index, Connection { slot, reader, limit: u64::MAX }),
                Err(damage) => shared.refuse(slot, *shard, &damage.to_string()),
            }
        }
    }

    fn cut_off(&mut self, index: usize, reason: &str) {
        let slot = self.connections.remove(index).slot;
        self.shared.refuse(slot, self.shard, reason);
    }

    /// The next frame, with the index of its connection.
    fn next(&mut self) -> Option<(usize, Record)> {
        let first = self.connections.partition_point(|connection| connection.slot < self.turn);
        for index in (first..self.connections.len()).chain(0..first) {
            let Connection { slot, reader, limit } = &mut self.connections[index];
            match reader.seek() {
                Ok(Some(record)) if record.position() < *limit => {
                    self.turn = *slot + 1;
                    return Some((index, record));
                }
                Ok(_) => {}
                Err(damage) => {
                    self.cut_off(index, &damage.to_string());
                    return self.next();
                }
            }
        }
        None
    }

    fn is_told_to_stop(&self) -> bool {
        let supervisor = self.shared.segment.state(self.shared.layout.supervisor_slot());
        // Acquire: pairs with `Watcher::ask_to_stop`, so that what was pushed before is visible.
        supervisor.is_present()
            && self.shared.segment.region().atomic(self.shared.layout.stop()).load(Acquire)
                == u64::from(supervisor.generation())
    }
}

impl<'a> Inbox<'a> {
    pub fn new(shared: SharedState, token: &'a SlotToken, waiter: Waiter) -> Result<Self> {
        let shard = token.slot();
        let (watch, types) = (
            Watch::new(&shared.segment, shared.layout.worker_slots(), Since::Now)?,
            Types::fixed(&shared.segment),
        );
        // A frame that a predecessor began must come first, as the next commit forgets how far it got.
        let turn = shared.shard_state(shard).worker as u32 as usize;
        let mut lanes = Lanes { shared, token, shard, connections: Vec::new(), turn, watch };
        lanes.connect();
        Ok(Self { shard, lanes, waiter, types, is_stopping: false })
    }

    /// Waits for a frame and hands it to `apply`. If that fails, its lane is cut off. Returns false at the end.
    pub fn deliver(&mut self, apply: impl FnOnce(Delivery<'_>, &Types) -> Result<()>) -> Result<bool> {
        let Some((index, record)) = self.wait()? else { return Ok(false) };
        let Lanes { shared, connections, .. } = &mut self.lanes;
        let Connection { slot, reader, .. } = &mut connections[index];
        // A slot changes hands only while its lanes are empty, so this is the sender's generation.
        let worker = u64::from(shared.segment.state(*slot).generation()) << 32 | *slot as u64;
        let payload = reader.view::<[u8]>(record).expect("bytes need no alignment");
        // Relaxed: only the supervisor reads it, once this process is dead.
        shared.applying(self.shard).store(*slot as u64, Relaxed);
        let outcome = apply(
            Delivery { worker, position: record.position(), type_id: record.type_id(), payload },
            &self.types,
        );
        shared.applying(self.shard).store(0, Relaxed);
        match outcome {
            Ok(()) => {
                reader.pass(record);
                reader.release();
                shared.event.notify();
            }
            Err(error) => self.lanes.cut_off(index, &error.to_string()),
        }
        Ok(true)
    }

    fn wait(&mut self) -> Result<Option<(usize, Record)>> {
        let Self { lanes, waiter, is_stopping, .. } = self;
        if !*is_stopping {
            let poll = |poll| {
                if poll == Poll::Probe {
                    lanes.shared.probe_unless_monitored()?;
                }
                if lanes.watch.refresh() {
                    lanes.connect();
                }
                if lanes.is_told_to_stop() { Err(Error::Cancelled) } else { Ok(lanes.next()) }
            };
            match waiter.admit(Deadline::Never).and_then(|()| waiter.until(Deadline::Never, poll)) {
                Err(Error::Cancelled) => *is_stopping = true,
                found => return found,
            }
            lanes.connect();
            let capacity = lanes.shared.layout.lane_capacity as u64;
            lanes
                .connections
                .iter_mut()
                .for_each(|connection| connection.limit = connection.reader.position() + capacity);
        }
        Ok(lanes.next())
    }
}
