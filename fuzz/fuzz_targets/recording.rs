//! Reads a recording of any bytes. Its checksums are mended first, or no change would get past them. From the project's root:
//!
//! ```sh
//! mkdir -p fuzz/corpus/recording && cp tests/fixtures/v2/recording/* fuzz/corpus/recording
//! cargo fuzz run -s none -a recording -- -max_total_time=600 -timeout=20
//! ```

#![no_main]

use ringshard::recording::{Entry, Recording};

fn mend(bytes: &mut [u8]) {
    // From the last on, since one block may contain another.
    for offset in (0..bytes.len() / 64).rev().map(|line| 64 * line) {
        let (header, rest) = bytes[offset..].split_at_mut(64);
        if let Some(body) = rest.get(..u32::from_le_bytes([12, 13, 14, 15].map(|at| header[at])) as usize)
            && header.starts_with(b"RINGSREC")
        {
            header[56..60].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
            let crc = crc32fast::hash(&[&header[..60], &offset.to_le_bytes()].concat());
            header[60..].copy_from_slice(&crc.to_le_bytes());
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (folder, mut bytes) =
        (tempfile::TempDir::with_prefix_in("ringshard-fuzz-", "/dev/shm").unwrap(), bytes.to_vec());
    mend(&mut bytes);
    std::fs::write(folder.path().join("00000001.ringshard"), bytes).unwrap();
    let Ok(mut recording) = Recording::open(&folder) else { return };
    let Ok(summary) = recording.summary() else { return };
    for seek in 0..3 {
        while let Ok(Some(entry)) = recording.read() {
            if let Entry::Message(message) = entry {
                let _ = message.get::<[u64]>();
                message
                    .of_type()
                    .and_then(|of| ringshard::inspect::Fields::of_layout(of.layout(), of.align())?.columns());
            }
        }
        let _ = match seek {
            0 => recording.seek_sequence(summary.sequences.end.wrapping_sub(1)),
            _ => recording.seek_time(summary.times_ns[1]),
        };
    }
});
