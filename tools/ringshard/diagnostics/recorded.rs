//! `ringshard inspect` on a recording. It reads all of it, to count and to check.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use ringshard::recording::{Entry, RecordedType, Recording};
use serde_json::json;

use super::text::{self, size};
use crate::command::output::{self, printable};
use crate::command::recording::{Faults, date};

/// Of the gaps and the damaged places, so many are listed.
const LISTED: usize = 100;

pub fn inspect(path: &Path, is_json: bool) -> Result<()> {
    let mut recording = Recording::open(path)?;
    let (summary, mut faults) = (recording.summary()?, Faults::quiet());
    let mut types = Vec::<(i32, Option<RecordedType>, u64)>::new();
    let (mut gaps, mut damage, mut gap_count, mut missed, mut stamped) =
        (Vec::new(), Vec::new(), 0, 0_u64, 0);
    while let Some(entry) = recording.read()? {
        match &entry {
            Entry::Message(message) => {
                stamped += u64::from(message.stamp_ns.is_some());
                match types
                    .iter_mut()
                    .find(|known| known.0 == message.type_id && known.1.as_ref() == message.of_type())
                {
                    Some(known) => known.2 += 1,
                    None => types.push((message.type_id, message.of_type().cloned(), 1)),
                }
            }
            Entry::Gap(gap) => {
                (gap_count, missed) = (gap_count + 1, missed.saturating_add(gap.messages.unwrap_or(0)));
                gaps.extend((gaps.len() < LISTED).then_some(*gap));
            }
            Entry::Damage(place) => damage.extend((damage.len() < LISTED).then(|| place.clone())),
            _ => {}
        }
        faults.report(entry);
    }
    let (messages, [first_ns, last_ns]) = (types.iter().map(|known| known.2).sum::<u64>(), summary.times_ns);
    let layout = |of: &Option<RecordedType>| of.as_ref().map_or(String::new(), |of| of.layout().into());
    if is_json {
        let types =
            types.iter().map(|(id, of, count)| json!({ "id": id, "layout": layout(of), "messages": count }));
        let gaps = gaps.iter().map(|gap| json!({ "sequence": gap.sequence, "messages": gap.messages, "bytes": gap.bytes, "sender": gap.sender }));
        let damage = damage.iter().map(|place| json!({ "path": place.path.display().to_string(), "offset": place.offset, "bytes": place.bytes, "sequence": place.sequence }));
        output::json(&json!({
            "kind": "recording", "channel": summary.channel, "channel_kind": summary.kind, "files": summary.files, "bytes": summary.bytes,
            "messages": messages, "stamped": stamped, "first_sequence": summary.sequences.start, "next_sequence": summary.sequences.end,
            "first_time_ns": first_ns, "last_time_ns": last_ns, "types": Vec::from_iter(types),
            "gap_count": gap_count, "missed": missed, "gaps": Vec::from_iter(gaps), "damage": Vec::from_iter(damage),
        }))?;
        return faults.finish();
    }
    let (out, kind) = (&mut io::stdout().lock(), printable(summary.kind.as_bytes()));
    writeln!(
        out,
        "{path:?}: a recording of the {kind} {:?}, with {} in {} file(s)",
        summary.channel,
        size(summary.bytes),
        summary.files
    )?;
    writeln!(out, "{messages} message(s), {stamped} of them stamped; {gap_count} gap(s)")?;
    if messages > 0 {
        let (first, last) = (summary.sequences.start, summary.sequences.end.saturating_sub(1));
        writeln!(
            out,
            "from sequence {first} at {}\n  to sequence {last} at {}\n",
            date(first_ns),
            date(last_ns)
        )?;
        let rows = types
            .iter()
            .map(|(id, of, count)| [id.to_string(), count.to_string(), printable(layout(of).as_bytes())]);
        text::table(out, ["TYPE", "MESSAGES", "LAYOUT"], &rows.collect::<Vec<_>>())?;
    }
    gaps.iter().try_for_each(|gap| writeln!(out, "gap: {gap}"))?;
    damage.iter().try_for_each(|place| writeln!(out, "damage: {place}"))?;
    faults.finish()
}
