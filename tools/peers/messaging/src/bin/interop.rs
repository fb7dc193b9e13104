//! Shows that a lane is Aeron's `aeron_spsc_rb`, byte for byte. Aeron's C code writes messages that
//! ringshard reads, and then the other way round. Aeron's end is a child process, which knows only a
//! path, an offset and a length.

use std::ffi::c_void;
use std::fs::File;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, slice, thread};

use anyhow::{Context, Result, bail, ensure};
use memmap2::{MmapOptions, MmapRaw};
use ringshard::{Error, ExternalLane, Message, Queue, Untyped};
use rusteron_media_driver::bindings as aeron;

const MESSAGES: u64 = 1_000_000;
const CAPACITY: usize = 64 << 10;
/// Aeron's writer takes nothing larger.
const AERON_MAX_BYTES: usize = CAPACITY / 8;
/// Its reader takes whatever ringshard can send.
const RINGSHARD_MAX_BYTES: usize = CAPACITY - 128;
const TYPE_ID: i32 = <[u8]>::TYPE.id();
const TIMEOUT: Duration = Duration::from_secs(10);

/// The messages that both ends expect, in order.
struct Script {
    max_bytes: usize,
    count: u64,
    payload: Vec<u8>,
}

impl Script {
    fn new(max_bytes: usize) -> Self {
        Self { max_bytes, count: 0, payload: Vec::new() }
    }

    fn is_over(&self) -> bool {
        self.count >= MESSAGES
    }

    /// Most payloads are small, some are empty, and a few reach the limit.
    fn next(&mut self) -> &[u8] {
        let mut random = fastrand::Rng::with_seed(self.count);
        let bytes = match random.u32(..10_000) {
            0 => self.max_bytes,
            1..10 => random.usize(..self.max_bytes),
            10..1000 => random.usize(..2048),
            _ => random.usize(..128),
        };
        self.payload.resize(bytes, 0);
        random.fill(&mut self.payload);
        self.count += 1;
        &self.payload
    }

    fn verify(&mut self, type_id: i32, payload: &[u8]) -> Result<()> {
        ensure!(type_id == TYPE_ID && payload == self.next(), "message {} is wrong", self.count);
        Ok(())
    }
}

/// Aeron's view of a lane.
struct Ring {
    ring: aeron::aeron_spsc_rb_t,
    _mapping: MmapRaw,
}

impl Ring {
    fn open(path: &str, offset: u64, bytes: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let mapping = MmapOptions::new().offset(offset).len(bytes).map_raw(&file)?;
        let mut ring = aeron::aeron_spsc_rb_t::default();
        // SAFETY: the mapping is `bytes` long, and lives as long as the ring.
        let status = unsafe { aeron::aeron_spsc_rb_init(&mut ring, mapping.as_mut_ptr().cast(), bytes) };
        ensure!(status == 0, "Aeron refuses a ring of {bytes} bytes");
        Ok(Self { ring, _mapping: mapping })
    }

    fn write_all(&mut self) -> Result<()> {
        let mut script = Script::new(AERON_MAX_BYTES);
        while !script.is_over() {
            let payload = script.next();
            retry(|| {
                // SAFETY: the ring is initialised, this is its only writer, and the payload is a slice.
                let status = unsafe {
                    aeron::aeron_spsc_rb_write(
                        &mut self.ring,
                        TYPE_ID,
                        payload.as_ptr().cast(),
                        payload.len(),
                    )
                };
                status == aeron::aeron_rb_write_result_t::AERON_RB_SUCCESS
            })?;
        }
        Ok(())
    }

    fn read_all(&mut self) -> Result<()> {
        unsafe extern "C" fn verify(type_id: i32, payload: *const c_void, bytes: usize, script: *mut c_void) {
            // SAFETY: Aeron passes a committed payload, and the script that it was given.
            let (payload, script) =
                unsafe { (slice::from_raw_parts(payload.cast(), bytes), &mut *script.cast::<Script>()) };
            script.verify(type_id, payload).unwrap();
        }

        let mut script = Script::new(RINGSHARD_MAX_BYTES);
        while !script.is_over() {
            // SAFETY: the ring is initialised, this is its only reader, and `verify` takes a script.
            retry(|| unsafe {
                aeron::aeron_spsc_rb_read(&mut self.ring, Some(verify), (&raw mut script).cast(), 100) > 0
            })?;
        }
        ensure!(script.count == MESSAGES, "there are too many messages");
        Ok(())
    }

    fn laps(&self) -> i64 {
        // SAFETY: the descriptor lies in the mapping, and its words are aligned.
        let tail = unsafe { (&raw const (*self.ring.descriptor).tail_position).read_volatile() };
        tail / CAPACITY as i64
    }
}

fn retry(mut attempt: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !attempt() {
        ensure!(started.elapsed() < TIMEOUT, "Aeron made no progress for {TIMEOUT:?}");
        thread::yield_now();
    }
    Ok(())
}

/// The process at Aeron's end, killed on drop.
struct Aeron(Child);

impl Aeron {
    fn start(verb: &str, lane: &ExternalLane) -> Result<Self> {
        let place = [lane.offset().to_string(), lane.bytes().to_string()];
        Ok(Self(Command::new(env::current_exe()?).arg(verb).arg(lane.path()).args(place).spawn()?))
    }

    fn finish(mut self) -> Result<()> {
        ensure!(self.0.wait()?.success(), "Aeron's end failed");
        Ok(())
    }
}

impl Drop for Aeron {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn aeron_to_ringshard(queue: &Queue) -> Result<()> {
    let (lane, mut receiver) = (queue.external_sender()?, queue.receiver()?);
    let (aeron, mut script) = (Aeron::start("write", &lane)?, Script::new(AERON_MAX_BYTES));
    while !script.is_over() {
        let message = receiver.recv_timeout::<Untyped>(TIMEOUT)?;
        script.verify(message.type_id(), message.bytes())?;
    }
    aeron.finish()?;
    lane.close();
    ensure!(matches!(receiver.recv_timeout::<Untyped>(TIMEOUT), Err(Error::Closed)), "the queue goes on");
    Ok(())
}

fn ringshard_to_aeron(queue: &Queue) -> Result<()> {
    let (lane, mut sender) = (queue.external_receiver()?, queue.sender()?);
    let (aeron, mut script) = (Aeron::start("read", &lane)?, Script::new(RINGSHARD_MAX_BYTES));
    while !script.is_over() {
        sender.send_timeout(script.next(), TIMEOUT)?;
    }
    aeron.finish()?;
    lane.close();
    Ok(())
}

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {
            let folder = tempfile::tempdir_in("/dev/shm")?;
            // Aeron wakes nobody, so a peer that slept would wait out each sleep.
            let queue =
                |name| Queue::named(name).dir(folder.path()).capacity(CAPACITY).wait(ringshard::Wait::Spin);
            aeron_to_ringshard(&queue("in")).context("Aeron to ringshard")?;
            ringshard_to_aeron(&queue("out")).context("ringshard to Aeron")?;
            ringshard_to_aeron(&queue("aligned").align(64)).context("ringshard to Aeron, with padding")?;
            println!("every payload was verified");
        }
        [verb, path, offset, bytes] => {
            let mut ring = Ring::open(path, offset.parse()?, bytes.parse()?)?;
            if verb == "write" { ring.write_all() } else { ring.read_all() }?;
            println!("aeron_spsc_rb_{verb}: {MESSAGES} messages in {} laps", ring.laps());
        }
        _ => bail!("usage: interop"),
    }
    Ok(())
}
