//! Reads a table's shape, and how far a served one's shards and workers have got.

use super::site::Site;
use super::{Inspector, MemberTable, Serving, ShardProgress, Snapshot, TableInfo, WorkerProgress};
use crate::protocol::redo_log::layout as redo_log;
use crate::shard::TableSpec;
use crate::shard::layout::{Served, Shape, ShardState, TableLayout, control, count_keys, refusal};
use crate::{PeerState, Result};

/// `taken` has the slots that have ever had a peer. The other lanes are holes.
pub(super) fn read(
    file: &Inspector,
    shape: &Shape,
    taken: &[usize],
    segment: &Snapshot,
) -> Result<TableInfo> {
    let parts = shape.extents();
    Ok(TableInfo {
        rows: shape.first().rows,
        columns: shape.first().columns,
        members: members(file, shape)?,
        split: format!("{:?}", shape.split).to_lowercase(),
        shard_columns: (0..shape.shards)
            .map(|shard| parts[shape.split.part_of(shard)].columns.clone())
            .collect(),
        served: shape.served().map(|layout| serving(file, shape, &layout, taken, segment)).transpose()?,
    })
}

fn members(file: &Inspector, shape: &Shape) -> Result<Vec<MemberTable>> {
    let Some(layout) = shape.served() else { return Ok(Vec::new()) };
    let member = |(spec, table): (&TableSpec, &TableLayout)| {
        let is_taken = |row: u32| {
            let end = table.rows.values.0 + 4 * (row as usize + 1) * table.rows.shape.columns;
            file.read::<u64>(end - 8).map(|stamp| stamp != 0)
        };
        let keys =
            (0..shape.shards).map(|shard| count_keys(table.keys_per_shard, shard, shape.shards, is_taken));
        Ok(MemberTable {
            name: spec.name.clone(),
            rows: spec.rows,
            columns: spec.columns,
            precision: spec.precision.name().into(),
            keys: spec.is_keyed.then(|| keys.sum()).transpose()?,
            evicts: spec.evicts,
        })
    };
    shape.described().iter().zip(layout.tables.iter()).map(member).collect()
}

fn serving(
    file: &Inspector,
    shape: &Shape,
    layout: &Served,
    taken: &[usize],
    segment: &Snapshot,
) -> Result<Serving> {
    let mut shards =
        (0..shape.shards).map(|shard| progress(file, layout, shard)).collect::<Result<Vec<_>>>()?;
    let is_live = |slot| segment.peer(slot).is_some_and(|peer| peer.state != PeerState::Dead);
    let mut workers = Vec::new();
    for &slot in taken.iter().filter(|slot| layout.worker_slots().contains(slot)) {
        let steps = file.read(layout.control(slot) + control::CLOCK)?;
        let is_pushing = is_live(slot) && file.read::<u64>(layout.control(slot) + control::PUSHING)? != 0;
        let mut worker = WorkerProgress {
            slot,
            is_pushing,
            lag_bytes: 0,
            steps,
            steps_behind: None,
            cut_off_reason: None,
        };
        for (index, shard) in shards.iter_mut().enumerate() {
            let (data, capacity) = (layout.lane(slot, index), layout.lane_capacity);
            // A lane that is cut off may be damaged, or in the middle of a reset. So this asks before and after.
            let (earlier, lag) = (reason(file, data + capacity)?, Site::lane(data, capacity).lag(file));
            if let Some(reason) = earlier.or(reason(file, data + capacity)?) {
                worker.cut_off_reason.get_or_insert(format!("shard {index}: {reason}"));
                continue;
            }
            let lag = lag?;
            worker.lag_bytes += lag;
            shard.lag_bytes += lag;
        }
        if segment.peer(slot).is_some() || worker.lag_bytes > 0 || worker.cut_off_reason.is_some() {
            workers.push(worker);
        }
    }
    let most = workers.iter().filter(|worker| is_live(worker.slot)).map(|worker| worker.steps).max();
    for worker in workers.iter_mut().filter(|worker| is_live(worker.slot)) {
        worker.steps_behind = most.map(|most| most - worker.steps);
    }
    let learning_rate = shards[0].learning_rate;
    let optimizer = shape.optimizer.learning_rate(learning_rate).to_string();
    Ok(Serving { optimizer, learning_rate, shards, workers })
}

fn progress(file: &Inspector, layout: &Served, shard: usize) -> Result<ShardProgress> {
    let log = layout.logs.0 + shard * layout.log.log_bytes();
    let commit = file.read::<u64>(log + redo_log::COMMIT)? >> 1;
    let ShardState { updates, step, learning_rate, .. } = file.read(log + redo_log::metadata(commit))?;
    Ok(ShardProgress { updates, optimizer_step: step, learning_rate, lag_bytes: 0 })
}

/// Why the lane whose data ends at `end` was cut off, if it was.
fn reason(file: &Inspector, end: usize) -> Result<Option<String>> {
    let Some(length) = file.read::<u64>(end + refusal::LENGTH)?.checked_sub(1) else { return Ok(None) };
    let mut text = vec![0; (length as usize).min(refusal::MAX_BYTES)];
    file.read_into(end + refusal::TEXT, &mut text)?;
    Ok(Some(String::from_utf8_lossy(&text).replace(char::is_control, " ")))
}
