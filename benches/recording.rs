//! Stamps, recording, replay and seeking, with a thread at each end. Files go to `$TMPDIR`, and `RECORDING_GB` sets the size to seek in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use ringshard::recording::{Entry, Recorder, Recording, Replay};
use ringshard::{Broadcast, Queue, Stamps, Wait};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const PASSES: usize = 5;
const SMALL: u64 = 10_000_000;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Tick {
    id: u64,
    values: [u64; 3],
}
ringshard::message!(Tick { id, values }, type_id = 1);

fn tick(id: u64) -> Tick {
    Tick { id, values: [id; 3] }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

/// The medians of interleaved passes, of which each gives its seconds.
fn medians<const N: usize>(passes: usize, pass: impl Fn() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let all = (0..passes).map(|_| pass()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| {
        let mut each = Vec::from_iter(all.iter().map(|pass| pass[index]));
        each.sort_by(f64::total_cmp);
        each[passes / 2]
    }))
}

fn name(what: &str) -> String {
    format!("bench-{what}-{}", std::process::id())
}

/// Runs `send` while a thread receives this many ticks, and checks them.
fn into_queue(
    count: u64,
    stamps: Stamps,
    send: impl FnOnce(&mut ringshard::Sender) -> Result<()>,
) -> Result<f64> {
    let queue = Queue::named(name("stream")).stamps(stamps);
    let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
    timed(|| {
        let receiving = thread::spawn(move || {
            let mut next = 0;
            while next < count {
                receiver.recv_batch(usize::MAX, |tick: &Tick| next += u64::from(tick.id == next)).unwrap();
            }
        });
        send(&mut sender).map(|()| receiving.join().unwrap())
    })
}

fn round_trips(stamps: Stamps) -> Result<f64> {
    const TRIPS: u64 = 200_000;
    let [there, back] =
        ["there", "back"].map(|what| Queue::named(name(what)).stamps(stamps).wait(Wait::Spin));
    let (mut asker, mut asked, mut answerer, mut answers) =
        (there.sender()?, there.receiver()?, back.sender()?, back.receiver()?);
    let echo = thread::spawn(move || (0..TRIPS).try_for_each(|_| answerer.send(&*asked.recv::<Tick>()?)));
    let seconds = timed(|| {
        (0..TRIPS).try_for_each(|id| {
            asker.send(&tick(id))?;
            ensure!(answers.recv::<Tick>()?.id == id);
            Ok(())
        })
    });
    echo.join().unwrap()?;
    Ok(seconds? / TRIPS as f64)
}

fn record(
    folder: &Path,
    send: impl FnOnce(&mut ringshard::Sender) -> ringshard::Result<()> + Send,
) -> Result<f64> {
    let mut sender = Broadcast::named(name("recorded")).sender()?;
    let mut recorder = Recorder::named(name("recorded")).attach(folder)?;
    let seconds = timed(|| {
        thread::scope(|scope| {
            scope.spawn(move || send(&mut sender).unwrap());
            Ok(recorder.run()?)
        })
    });
    ensure!(recorder.gaps() == 0);
    seconds
}

fn mcap(path: &Path, count: u64) -> Result<f64> {
    // Its fastest: no compression, no index of the messages, and a large buffer.
    let options = mcap::WriteOptions::new().emit_message_indexes(false).calculate_data_section_crc(false);
    let mut writer = options.create(BufWriter::with_capacity(256 << 10, File::create(path)?))?;
    let channel_id = writer.add_channel(0, "ticks", "raw", &BTreeMap::new())?;
    timed(|| {
        for id in 0..count {
            let header = mcap::records::MessageHeader {
                channel_id,
                sequence: id as u32,
                log_time: id,
                publish_time: id,
            };
            writer.write_to_known_channel(&header, tick(id).as_bytes())?;
        }
        Ok(writer.finish().map(drop)?)
    })
}

fn peak_memory() -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim().into())
}

fn main() -> Result<()> {
    let ticks =
        |count| move |sender: &mut ringshard::Sender| (0..count).try_for_each(|id| sender.send(&tick(id)));
    for count in [SMALL / 10, SMALL] {
        record(tempfile::tempdir()?.path(), ticks(count))?;
        println!("peak memory after recording {count} messages: {}", peak_memory()?);
    }

    let [off, sampled, all, trip_off, trip_sampled, trip_all] = medians(15, || {
        let stream = |stamps| into_queue(SMALL, stamps, |sender| Ok(ticks(SMALL)(sender)?));
        let (off, sampled, all) = (Stamps::Off, Stamps::Sampled, Stamps::All);
        Ok([
            stream(off)?,
            stream(sampled)?,
            stream(all)?,
            round_trips(off)?,
            round_trips(sampled)?,
            round_trips(all)?,
        ])
    })?;
    let rate = |seconds: f64| SMALL as f64 / seconds / 1e6;
    println!(
        "M messages/s with no stamps, sampled and all: {:.0}, {:.0}, {:.0}",
        rate(off),
        rate(sampled),
        rate(all)
    );
    println!("mean round trip, ns: {:.0}, {:.0}, {:.0}", trip_off * 1e9, trip_sampled * 1e9, trip_all * 1e9);

    let [ours, theirs, replay] = medians(PASSES, || {
        let folder = tempfile::tempdir()?;
        let ours = record(folder.path(), ticks(SMALL))?;
        let replay = into_queue(SMALL, Stamps::Sampled, |sender| {
            Ok(Replay::new()
                .speed(f64::INFINITY)
                .run(&mut Recording::open(&folder)?, sender, |_| {})
                .map(drop)?)
        })?;
        drop(folder);
        Ok([ours, mcap(&tempfile::tempdir()?.path().join("x"), SMALL)?, replay])
    })?;
    println!(
        "recording 32 B: {:.1} M/s; MCAP's writer: {:.1} M/s; {:.1}x",
        rate(ours),
        rate(theirs),
        theirs / ours
    );
    println!("replay: {:.0} M/s", rate(replay));

    let large = vec![7_u8; 64 << 10];
    let stream = |count: u64| {
        let large = &large[..];
        move |sender: &mut ringshard::Sender| (0..count).try_for_each(|_| sender.send(large))
    };
    let [ours, plain] = medians(PASSES, || {
        let ours = record(tempfile::tempdir()?.path(), stream(8192))?;
        let mut file = tempfile::tempfile()?;
        Ok([ours, timed(|| Ok((0..8192).try_for_each(|_| file.write_all(&large))?))?])
    })?;
    println!(
        "recording 64 KiB: {:.2} GB/s; write: {:.2} GB/s; {:.2}x",
        0.537 / ours,
        0.537 / plain,
        plain / ours
    );

    let gigabytes: u64 = std::env::var("RECORDING_GB").map_or(Ok(10), |text| text.parse())?;
    let folder = tempfile::tempdir()?;
    record(folder.path(), stream(gigabytes * 15_259))?;
    let [first, last] = Recording::open(&folder)?.summary()?.times_ns;
    let seek = |part: u64| {
        timed(|| {
            let (mut recording, time_ns) = (Recording::open(&folder)?, first + (last - first) / 21 * part);
            recording.seek_time(time_ns)?;
            ensure!(matches!(recording.read()?, Some(Entry::Message(found)) if found.time_ns >= time_ns));
            Ok(())
        })
    };
    let mut seconds = (0..21).map(seek).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    println!(
        "opening {gigabytes} GB and seeking: median {:.1} ms, worst {:.1} ms",
        seconds[10] * 1e3,
        seconds[20] * 1e3
    );
    Ok(())
}
