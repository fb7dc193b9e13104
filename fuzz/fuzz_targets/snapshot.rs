//! Inspects damaged copies of small segments of every kind. From the project's root:
//!
//! ```sh
//! cargo fuzz run -s none -a snapshot -- -max_total_time=600 -timeout=20 -max_len=512 -len_control=0
//! ```
//!
//! Give each finding a test in `tests/inspect/damage.rs`.

#![no_main]

#[path = "../../tests/kinds/mod.rs"]
mod kinds;

use std::fs;
use std::hint::black_box;
use std::sync::LazyLock;

use kinds::{KINDS, NAME};
use ringshard::inspect::{Collect, Fields, Folder, Inspector};
use ringshard::shard::{Split, Table};
use ringshard::{Framer, Result};
use tempfile::TempDir;

fn folder() -> TempDir {
    TempDir::with_prefix_in("ringshard-fuzz-", "/dev/shm").unwrap()
}

/// Each file's bytes, and the offsets of its words that are not zero.
static SEEDS: LazyLock<Vec<(Vec<u8>, Vec<usize>)>> = LazyLock::new(|| {
    let channels = KINDS.map(|kind| {
        let folder = folder();
        let (mut receiver, mut sender) =
            (kind.receiver(folder.path()).unwrap(), kind.sender(folder.path()).unwrap());
        // The unread records span the end of the ring.
        for _ in 0..7 {
            sender.try_send(&[0; 500]).unwrap();
            receiver.try_recv().unwrap();
        }
        sender.try_send(b"text").unwrap();
        sender.try_send(&[0; 700]).unwrap();
        let _held = receiver.try_keep().unwrap();
        let mut framer = Framer::<[u32]>::new(1);
        let mut builder = framer.begin(vec![0; 128]).unwrap();
        builder.stack(&[1, 2]).and_then(|()| builder.stack(&[3])).unwrap();
        sender.with(|sender| sender.try_send(builder.frame())).unwrap();
        sender.with(|sender| sender.try_send(&1.5_f64)).unwrap();
        fs::read(folder.path().join(NAME)).unwrap()
    });
    let folder = folder();
    let _table = Table::named(NAME).dir(folder.path()).split(Split::Columns).shards(2).create(2, 16).unwrap();
    let seed = |bytes: Vec<u8>| {
        let used =
            (0..bytes.len()).step_by(8).filter(|&offset| bytes[offset..offset + 8] != [0; 8]).collect();
        (bytes, used)
    };
    channels.into_iter().chain(fs::read(folder.path().join(NAME))).map(seed).collect()
});

/// The first byte chooses the seed, and each change starts with four more.
fn damage(mut script: &[u8]) -> Vec<u8> {
    let (bytes, used) = &SEEDS[usize::from(*script.split_off_first().unwrap_or(&0)) % SEEDS.len()];
    let mut bytes = bytes.clone();
    while let Some((&[how, low, high, amount], rest)) = script.split_first_chunk() {
        script = rest;
        let place = usize::from(u16::from_le_bytes([low, high]));
        let offset = match how & 3 {
            0 => place * 8,
            1 => used[usize::from(low) % used.len()] + 8 * usize::from(high),
            _ => used[place % used.len()],
        } % bytes.len();
        let Some(word) = bytes[offset..].first_chunk_mut() else { continue };
        let old = u64::from_le_bytes(*word);
        match how >> 2 & 7 {
            0 => *word = u64::from(amount).to_le_bytes(),
            1 | 2 => *word = (old ^ 1 << (amount % 64)).to_le_bytes(),
            3 | 4 => *word = old.wrapping_add_signed(i64::from(amount as i8) * 8).to_le_bytes(),
            5 if amount == 255 => bytes.truncate(offset + 1),
            _ => {
                let new = script.split_off(..script.len().min(usize::from(amount % 64))).unwrap();
                bytes[offset..].iter_mut().zip(new).for_each(|(into, byte)| *into = *byte);
            }
        }
    }
    bytes
}

fn read(file: &Inspector, given: Option<&Fields>) -> Result<()> {
    let snapshot = file.snapshot()?;
    black_box((snapshot.backlog_bytes(), snapshot.live_peers()));
    let layouts: Vec<_> = snapshot.types.iter().filter_map(Fields::of).take(8).collect();
    for ring in &snapshot.rings {
        black_box(file.count_unread(ring).ok());
        for mut tap in [file.tap(ring), file.tap_at(ring, 0)] {
            let mut before = None;
            while before.replace(tap.position()) != Some(tap.position())
                && let Ok(batch) = tap.read()
            {
                for (record, fields) in batch
                    .records
                    .iter()
                    .flat_map(|record| layouts.iter().chain(given).map(move |fields| (record, fields)))
                {
                    black_box(fields.decode(&record.payload).map(|value| value.to_string()));
                }
            }
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // What follows the last newline is also read as a layout.
    let text = bytes.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let given = String::from_utf8_lossy(text).parse::<Fields>().ok();
    black_box(given.as_ref().map(|fields| fields.decode(bytes)));

    let temporary = folder();
    fs::write(temporary.path().join(NAME), damage(bytes)).unwrap();
    let folder = Folder::new(Some(temporary.path())).unwrap();
    black_box(folder.open(NAME).and_then(|file| read(&file, given.as_ref())).ok());
    // Nobody has the copy open, so this does not sleep.
    black_box(folder.diagnose(None).unwrap());
    black_box(folder.collect(NAME, Collect::default().dry_run(true)).unwrap());
});
