//! Pools: reuse, limits, handles, and holders that are killed. `RINGSHARD_KILLS` sets the number of random kills.

mod common;

use std::path::Path;
use std::time::Duration;

use common::{Process, files_in, folder, hear, say};
use ringshard::{Broadcast, BufferHandle, Error, Pool, PoolBuffer, Queue, Service, WorkQueue};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

common::roles!(hoarder, producer, filler);

const MIB: usize = 1 << 20;

fn open(folder: impl AsRef<Path>, limit: usize) -> Pool {
    common::attach(|| Pool::named("pool").dir(folder.as_ref()).limit(limit as u64).open().unwrap())
}

fn filled(pool: &Pool, bytes: usize, value: u8) -> PoolBuffer {
    let mut buffer = pool.alloc(bytes).unwrap();
    buffer.fill(value);
    buffer
}

#[test]
fn buffers_of_any_size_are_freed_in_any_order_and_reused() {
    let folder = folder();
    let pool = open(folder.path(), 64 * MIB);
    let sizes = [0, 1, 4096, 65_536, 65_537, MIB, 3 * MIB + 1].repeat(3);
    let mut buffers =
        Vec::from_iter(sizes.iter().enumerate().map(|(index, bytes)| filled(&pool, *bytes, index as u8)));
    for index in (0..buffers.len()).map(|step| step * 8 % sizes.len()) {
        let address = std::mem::replace(&mut buffers[index], pool.alloc(200_000).unwrap()).as_ptr();
        buffers[index] = filled(&pool, sizes[index], index as u8);
        assert_eq!(buffers[index].as_ptr(), address);
    }
    drop(pool);
    assert_eq!(files_in(folder.path()), 0);
    for (index, buffer) in buffers.iter().enumerate() {
        assert!(buffer.len() == sizes[index] && buffer.iter().all(|byte| *byte == index as u8));
    }
}

#[test]
fn the_limit_counts_only_what_is_in_use() {
    let folder = folder();
    let pool = open(folder.path(), 4 * MIB);
    let small = [(); 4].map(|()| filled(&pool, MIB, 1));
    assert!(
        matches!(pool.alloc(1), Err(Error::NoSpace { message, .. }) if message.contains("limit of 4.0 MiB"))
    );
    drop(small);
    filled(&pool, 4 * MIB, 2);
    assert!(matches!(pool.alloc(usize::MAX), Err(Error::Invalid(_))));
    assert!(matches!(Pool::named("pool").dir(folder.path()).limit(5).open(), Err(Error::Mismatch { .. })));
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Frame {
    number: u64,
    pixels: BufferHandle,
}
ringshard::message!(Frame { number, pixels }, type_id = 1);

#[test]
fn a_handle_is_taken_once_and_only_a_queue_carries_it() {
    let (folder, elsewhere) = (folder(), folder());
    let (pool, other, dir) = (open(folder.path(), MIB), open(elsewhere.path(), MIB), folder.path());
    assert!(matches!(other.give(filled(&pool, 1, 0)), Err(Error::Invalid(_))));
    let frame = Frame { number: 1, pixels: pool.give(filled(&pool, 3, 7)).unwrap() };
    let refusals = [
        Broadcast::named("b").dir(dir).sender().unwrap().send(&frame),
        WorkQueue::named("w").dir(dir).sender().unwrap().send(&frame.pixels),
        Service::named("s").dir(dir).client().unwrap().send(&frame).map(drop),
    ];
    assert!(
        refusals
            .iter()
            .all(|sent| matches!(sent, Err(Error::Invalid(text)) if text.contains("drop or repeat")))
    );
    Queue::named("q").dir(dir).sender().unwrap().send(&frame).unwrap();
    let mut receiver = Queue::named("q").dir(dir).receiver().unwrap();
    assert!(matches!(receiver.skip_to_latest(), Err(Error::Invalid(_))));
    assert!(other.take(&frame.pixels).is_err() && pool.take(&BufferHandle::new_zeroed()).is_err());
    assert_eq!(*pool.take(&receiver.recv::<Frame>().unwrap().pixels).unwrap(), [7; 3]);
    let first = pool.give(filled(&pool, 3, 8)).unwrap();
    let forwarded = pool.give(pool.take(&first).unwrap()).unwrap();
    assert!(pool.take(&first).is_err() && pool.take(&forwarded).is_ok());
    let _reused = pool.give(filled(&pool, 3, 8)).unwrap();
    assert!(matches!(pool.take(&frame.pixels), Err(Error::Invalid(text)) if text.contains("taken already")));
}

fn hoarder(args: &[String]) {
    let pool = open(&args[0], 4 * MIB);
    pool.send(&mut Queue::named("q").dir(&args[0]).sender().unwrap(), filled(&pool, MIB, 9)).unwrap();
    let _held = [(); 3].map(|()| filled(&pool, MIB, 1));
    say("full");
    hear();
}

#[test]
fn a_dead_holders_buffers_come_back_and_its_sent_one_stays() {
    for is_open_meanwhile in [true, false] {
        let folder = folder();
        let early = is_open_meanwhile.then(|| open(folder.path(), 4 * MIB));
        let child = Process::spawn(hoarder, &[folder.path().to_str().unwrap()]);
        child.expect("full");
        early.iter().for_each(|pool| assert!(matches!(pool.alloc(MIB), Err(Error::NoSpace { .. }))));
        child.kill();
        let pool = early.unwrap_or_else(|| open(folder.path(), 4 * MIB));
        #[cfg(feature = "inspect")]
        {
            let seen = ringshard::inspect::Inspector::open(folder.path().join("pool"))
                .unwrap()
                .snapshot()
                .unwrap()
                .pool
                .unwrap();
            assert_eq!(
                (seen.sent, seen.sent_bytes, seen.held),
                (1, MIB as u64, 3 * u64::from(is_open_meanwhile))
            );
        }
        let _ours = [(); 3].map(|()| filled(&pool, MIB, 2));
        let sent = pool.recv(&mut Queue::named("q").dir(folder.path()).receiver().unwrap()).unwrap();
        assert!(sent.iter().all(|byte| *byte == 9));
    }
}

fn producer(args: &[String]) {
    let (pool, mut sender) =
        (open(&args[0], 256 * MIB), Queue::named("q").dir(&args[0]).capacity(4096).sender().unwrap());
    for step in 0_usize.. {
        let (_held, bytes) = (filled(&pool, 5000, 0), 1 + step * 7919 % 100_000);
        pool.send(&mut sender, filled(&pool, bytes, bytes as u8)).unwrap();
    }
}

#[test]
fn no_kill_spoils_a_buffer_or_loses_more_than_one() {
    let kills = std::env::var("RINGSHARD_KILLS").map_or(30, |kills| kills.parse().unwrap());
    let folder = folder();
    let (pool, queue) = (open(folder.path(), 256 * MIB), Queue::named("q").dir(folder.path()).capacity(4096));
    let (mut receiver, mut kept) = (common::attach(|| queue.keep_open(true).receiver().unwrap()), Vec::new());
    let mut receive =
        |kept: &mut Vec<PoolBuffer>, timeout| match receiver.recv_timeout::<BufferHandle>(timeout) {
            Ok(handle) => {
                kept.push(pool.take(&handle).unwrap());
                true
            }
            Err(error) => matches!(error, Error::PeerDied(_)),
        };
    let check = |buffer: PoolBuffer| assert!(buffer.iter().all(|byte| *byte == buffer.len() as u8));
    for kill in 0..kills {
        let _children = [(); 2].map(|()| Process::spawn(producer, &[folder.path().to_str().unwrap()]));
        for step in 0..100 + kill * 37 % 200 {
            assert!(receive(&mut kept, common::DEADLINE));
            (kept.len() > 50).then(|| check(kept.swap_remove(step * 13 % 50)));
        }
    }
    while receive(&mut kept, Duration::from_millis(50)) {}
    kept.into_iter().for_each(check);
    pool.trim().unwrap();
    #[cfg(feature = "inspect")]
    {
        let seen = ringshard::inspect::Inspector::open(folder.path().join("pool"))
            .unwrap()
            .snapshot()
            .unwrap()
            .pool
            .unwrap();
        assert!(seen.held == 0 && seen.free == 0 && seen.sent <= 2 * kills as u64, "{seen:?}");
    }
}

fn filler(args: &[String]) {
    let pool = open(&args[0], 64 * MIB);
    let buffers = Vec::from_iter(
        std::iter::from_fn(|| pool.alloc(MIB).ok()).map(|mut buffer| (buffer.fill(1), buffer).1),
    );
    assert!(matches!(pool.alloc(MIB), Err(Error::NoSpace { .. })));
    say(buffers.len());
    drop(buffers);
    filled(&pool, 7 * MIB, 1);
    say("reused");
}

#[test]
fn a_full_filesystem_is_an_error() {
    let folder = folder();
    let dir = folder.path().to_str().unwrap();
    let mount = format!("mount -t tmpfs -o size=8m tmpfs {dir} && exec \"$0\" \"$@\"");
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &mount];
    if common::is_permitted(&wrapper) {
        let child = Process::spawn_under(&wrapper, filler, &[dir]);
        ["7", "reused"].into_iter().for_each(|line| child.expect(line));
    }
}
