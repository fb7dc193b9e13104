//! How a shard gives keys their rows: admission, allocation and eviction.
//!
//! Every choice depends only on what is committed and on the frame, so a successor that repeats a transaction makes the same ones.

use super::layout::SIGHTING_CELLS;
use super::member::{Label, Member, NO_ROW};
use super::push::Body;
use super::rows::Staging;
use crate::protocol::redo_log::Store;
use crate::protocol::redo_log::index::{Hashed, mix, scale};
use crate::protocol::redo_log::layout::nth_row;
use crate::{Error, Result};

/// Of this many rows the coldest is evicted, as in Redis's approximate LRU.
const SAMPLES: usize = 16;

pub(super) enum Seat {
    /// The index of the key's staged row.
    Record(usize),
    NotAdmitted,
    Full,
    /// Every row that it could evict is staged.
    AfterCommit,
}

/// The committed row of a key of this shard's. `likely` is from `Member::locate`.
#[inline(always)]
fn find(staging: &Staging, member: &Member, key: u64, likely: u32) -> Option<u32> {
    let (store, shard) = (&member.store, staging.log.shard());
    let is_it = |row: u32| {
        (row as usize) < store.shape().rows && store.owner(row) == shard && member.label(row).is_for(key)
    };
    match likely {
        // The keys of a frame differ, so none of them has made an entry for this one.
        NO_ROW => None,
        _ if is_it(likely) => Some(likely),
        _ => member.index.find(member.hash(key), is_it),
    }
}

/// Places the keys of one frame.
pub(super) struct Placer<'a> {
    member: &'a Member,
    shard: usize,
    must_admit: bool,
    /// How many rows are taken, once that has been needed.
    taken: Option<usize>,
    /// Whether a staged row has lost its key.
    has_evicted: bool,
}

impl<'a> Placer<'a> {
    pub fn new(member: &'a Member, shard: usize, must_admit: bool) -> Self {
        Self { member, shard, must_admit, taken: None, has_evicted: false }
    }

    pub fn after_commit(&mut self) {
        self.has_evicted = false;
    }

    #[inline(always)]
    pub fn stage(&mut self, staging: &mut Staging, key: u64, likely: u32) -> Result<Seat> {
        match find(staging, self.member, key, likely) {
            Some(row) if !self.has_evicted || staging.log.find(row).is_none() => {
                staging.stage(self.member, row).map(Seat::Record)
            }
            _ => self.stage_new(staging, key),
        }
    }

    fn stage_new(&mut self, staging: &mut Staging, key: u64) -> Result<Seat> {
        let (member, hashed) = (self.member, self.member.hash(key));
        let sightings = member.sightings.as_ref().filter(|_| self.must_admit);
        if sightings.is_some_and(|store| sightings_of(store, hashed) < member.spec.admit_after) {
            return Ok(Seat::NotAdmitted);
        }
        let taken = self.taken.get_or_insert_with(|| member.keys_in(self.shard));
        let row = if *taken < member.keys_per_shard {
            *taken += 1;
            nth_row(self.shard, *taken - 1, member.shards())
        } else if !member.spec.evicts {
            return Ok(Seat::Full);
        } else {
            let Some(row) = self.coldest(staging) else { return Ok(Seat::AfterCommit) };
            member.index.remove(member.hash(member.label(row).key), row);
            self.has_evicted = true;
            row
        };
        if !member.index.insert(hashed, row) {
            return Err(Error::corrupt(format!("the index of {} is damaged", member.spec.title())));
        }
        let record = staging.stage(member, row)?;
        staging.log.edit(record, |words, state| {
            member.spec.write_first_values(key, words);
            state.fill(0.0);
        });
        Ok(Seat::Record(record))
    }

    /// Among a sample of the rows that are not staged.
    fn coldest(&self, staging: &Staging) -> Option<u32> {
        let (member, seed) = (self.member, mix(staging.state.updates));
        let sample: [u32; SAMPLES] = std::array::from_fn(|draw| {
            let n = match member.keys_per_shard {
                few @ ..=SAMPLES => draw % few,
                many => scale(mix(seed.wrapping_add(draw as u64)), many),
            };
            nth_row(self.shard, n, member.shards())
        });
        sample.iter().for_each(|row| member.store.values().prefetch_line(member.label_start(*row)));
        let coldest = sample.into_iter().min_by_key(|row| member.label(*row).stamp);
        // A staged row is the warmest, and its stamp does not say so yet.
        coldest.filter(|row| staging.log.find(*row).is_none())
    }
}

/// The key's bucket among the sightings, and its cell with a count of zero.
fn sighting(store: &Store, key: Hashed) -> (u32, u32) {
    let shards = store.log().shards;
    (nth_row(key.shard, scale(key.rest, store.shape().rows / shards), shards), key.tag & !0xff | 0x100)
}

fn sightings_of(store: &Store, key: Hashed) -> u8 {
    let ((bucket, tag), mut cells) = (sighting(store, key), [0.0; SIGHTING_CELLS]);
    store.values().load(bucket as usize * SIGHTING_CELLS, &mut cells);
    cells.into_iter().map(f32::to_bits).find(|cell| cell & !0xff == tag).unwrap_or(0) as u8
}

/// Counts each key of the frame that has no row. A full bucket forgets one at random.
pub(super) fn count_sightings(
    staging: &mut Staging,
    member: &Member,
    body: &Body<'_>,
    likely: &[u32],
) -> Result<()> {
    let Some(store) = member.sightings.as_ref().filter(|_| staging.state.done < body.count as u64) else {
        return Ok(());
    };
    staging.select(store);
    for index in staging.state.done as usize..body.count {
        member.store.prefetch_after(likely, index, member.store.shape().columns);
        let key = body.id(index);
        if find(staging, member, key, likely[index]).is_none() {
            let (bucket, tag) = sighting(store, member.hash(key));
            let record = staging.log.find(bucket).or_else(|| staging.log.stage(bucket));
            let forgotten = scale(mix(key ^ staging.state.position), SIGHTING_CELLS);
            staging.log.edit(record.expect("it is this shard's, and the log has room"), |cells, _| {
                let cells: &mut [u32] = bytemuck::cast_slice_mut(cells);
                let own = cells.iter().position(|cell| cell & !0xff == tag);
                // One that had enough was admitted, and has been evicted since.
                let count = own.map(|own| cells[own] as u8).filter(|count| *count < member.spec.admit_after);
                let place = own.or_else(|| cells.iter().position(|cell| *cell == 0)).unwrap_or(forgotten);
                cells[place] = tag | u32::from(count.unwrap_or(0) + 1);
            });
        }
        if staging.log.staged().len() == staging.batch_rows() || index + 1 == body.count {
            staging.commit(index as u64 + 1);
        }
    }
    Ok(())
}

/// Frees the shard's rows from the last on, so that those that are taken stay the first.
pub(super) fn clear(staging: &mut Staging, member: &Member) -> Result<()> {
    staging.select(&member.store);
    let shard = staging.log.shard();
    for row in (0..member.keys_in(shard)).rev().map(|n| nth_row(shard, n, member.shards())) {
        member.index.remove(member.hash(member.label(row).key), row);
        let record = staging.stage(member, row)?;
        staging.log.edit(record, |words, _| Label::default().write(words));
        if staging.log.staged().len() == staging.batch_rows() {
            staging.commit(0);
        }
    }
    Ok(())
}
