//! The cost of stacking one message, in a frame of 10 entries and in one of 10,000. Each benchmark
//! checks the frame that it built.

use std::hint::black_box;
use std::time::Instant;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use ringshard::{Frame, Framer};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Visit {
    page: u64,
    user: u64,
}
ringshard::message!(Visit { page, user }, type_id = 1, joins);

fn visit(page: u64) -> Visit {
    black_box(Visit { page, user: !page })
}

fn assert_holds(frame: &Frame<Visit>, entries: u64, runs: u64) {
    let counted: u64 = frame.entries().map(|entry| u64::from(entry.unwrap().1)).sum();
    assert_eq!((frame.len() as u64, counted), (entries, runs));
}

fn stacking(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("stack");
    for entries in [10, 10_000] {
        let (mut framer, mut words) = (Framer::new(0), vec![0_u64; 3 + 3 * entries as usize]);

        // Each message equals an entry. All the entries take turns.
        group.bench_function(BenchmarkId::new("join", entries), |b| {
            b.iter_custom(|count| {
                let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
                (0..entries).for_each(|page| frame.stack(&visit(page)).unwrap());
                let started = Instant::now();
                for page in (0..entries).cycle().take(count as usize) {
                    frame.stack(&visit(page)).unwrap();
                }
                let elapsed = started.elapsed();
                assert_holds(frame.frame(), entries, entries + count);
                elapsed
            });
        });

        // Each message is new. A full frame gives way to an empty one.
        group.bench_function(BenchmarkId::new("append", entries), |b| {
            b.iter_custom(|count| {
                let (frames, started) = (count.div_ceil(entries), Instant::now());
                for _ in 0..frames {
                    let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
                    (0..entries).for_each(|page| frame.stack(&visit(page)).unwrap());
                    black_box(frame.finish());
                }
                let elapsed = started.elapsed();
                assert_holds(Frame::ref_from_bytes(words.as_bytes()).unwrap(), entries, entries);
                elapsed.mul_f64(count as f64 / (frames * entries) as f64)
            });
        });
    }
}

criterion_group!(benches, stacking);
criterion_main!(benches);
