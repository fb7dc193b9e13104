//! Aeron's IPC transport and its bare ring, through its C API. A message of one byte marks the end.

use std::ffi::{CStr, CString, c_int, c_void};
use std::fs::File;
use std::hint::spin_loop;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::time::Duration;
use std::{env, slice, thread};

use anyhow::{Result, bail, ensure};
use memmap2::{MmapOptions, MmapRaw};
use ringshard::launch::Scope;
use rusteron_media_driver::bindings::*;
use rusteron_media_driver::{AeronDriver, AeronDriverContext};

use crate::harness::case::{Case, Measure, Part};
use crate::harness::workload::{Link, Outcome, fill, play};

const MTU: usize = 65_504;
const CHANNEL: &str = "aeron:ipc?term-length=64m|mtu=65504|sparse=false";

/// Runs the media driver until standard input closes, if this process was started for that.
pub fn drive_if_asked() -> Result<()> {
    if env::args().nth(1).is_some_and(|role| role == "aeron-driver") {
        let driver = AeronDriver::new(&AeronDriverContext::new()?)?;
        driver.start(false)?;
        println!();
        std::io::read_to_string(std::io::stdin())?;
        std::process::exit(0);
    }
    Ok(())
}

fn folder(owner: u32) -> String {
    format!("/dev/shm/aeron-peers-{owner}")
}

/// The driver runs only during Aeron's own passes.
pub fn with_driver<T>(pass: impl FnOnce() -> Result<T>) -> Result<T> {
    let folder = folder(std::process::id());
    let mut driver = Command::new(env::current_exe()?);
    driver.arg("aeron-driver").env("AERON_DIR", &folder).env("AERON_THREADING_MODE", "SHARED");
    let mut driver = driver.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    std::io::Read::read_exact(driver.stdout.as_mut().expect("piped"), &mut [0])?;
    let outcome = pass();
    driver.wait()?;
    std::fs::remove_dir_all(folder)?;
    outcome
}

fn check(status: c_int) -> Result<c_int> {
    // SAFETY: it returns this thread's error text, which ends with a zero.
    ensure!(status >= 0, "{:?}", unsafe { CStr::from_ptr(aeron_errmsg()) });
    Ok(status)
}

/// What a handler is given: the caller's visitor, and whether the end has come.
struct Visitor<F>(F, bool);

impl<F: FnMut(&[u8])> Visitor<F> {
    /// # Safety
    /// `this` is a `Visitor<F>`, and the rest is a committed payload.
    #[inline(always)]
    unsafe fn visit(this: *mut c_void, payload: *const u8, bytes: usize) {
        // SAFETY: the caller's promise.
        let (Self(visit, is_over), payload) =
            unsafe { (&mut *this.cast::<Self>(), slice::from_raw_parts(payload, bytes)) };
        if bytes == 1 { *is_over = true } else { visit(payload) }
    }

    unsafe extern "C-unwind" fn fragment(
        this: *mut c_void,
        payload: *const u8,
        bytes: usize,
        _: *mut aeron_header_t,
    ) {
        // SAFETY: `poll` passes itself, and Aeron the payload.
        unsafe { Self::visit(this, payload, bytes) }
    }

    unsafe extern "C" fn record(_: i32, payload: *const c_void, bytes: usize, this: *mut c_void) {
        // SAFETY: as in `fragment`.
        unsafe { Self::visit(this, payload.cast(), bytes) }
    }

    /// Calls `read` until it visits something. A receiver of small messages that has caught up backs
    /// off, which keeps it away from the sender's cache lines and raises Aeron's throughput.
    #[inline(always)]
    fn poll(&mut self, backs_off: bool, mut read: impl FnMut(&mut Self) -> usize) -> bool {
        loop {
            let count = read(self);
            if backs_off && count < 256 {
                (0..128).for_each(|_| spin_loop());
            }
            if count > 0 {
                return !self.1;
            }
            spin_loop();
        }
    }
}

fn backs_off(case: &Case) -> bool {
    case.measure == Measure::Throughput && case.size < 1024
}

struct Ipc {
    publication: *mut aeron_exclusive_publication_t,
    image: *mut aeron_image_t,
    backs_off: bool,
    /// A message over the MTU cannot be claimed, and arrives in fragments.
    whole: Vec<u8>,
    filled: usize,
}

impl Link for Ipc {
    #[inline(always)]
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        let mut claim = aeron_buffer_claim_t { frame_header: null_mut(), data: null_mut(), length: 0 };
        let is_large = size > MTU - 32;
        if is_large {
            fill(&mut self.whole, number);
        }
        // SAFETY: the publication is open and this thread's, and a claim that succeeded has `size` bytes.
        unsafe {
            loop {
                match match is_large {
                    true => aeron_exclusive_publication_offer(
                        self.publication,
                        self.whole.as_ptr(),
                        size,
                        None,
                        null_mut(),
                    ),
                    false => aeron_exclusive_publication_try_claim(self.publication, size, &mut claim),
                } {
                    0.. => break,
                    -3..0 => spin_loop(),
                    status => bail!("Aeron's publication failed with {status}"),
                }
            }
            if !is_large {
                fill(slice::from_raw_parts_mut(claim.data, size), number);
                aeron_buffer_claim_commit(&mut claim);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, max: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        fn poll<F: FnMut(&[u8])>(image: *mut aeron_image_t, backs_off: bool, max: usize, visit: F) -> bool {
            Visitor(visit, false).poll(backs_off, |visitor| {
                // SAFETY: the image is retained, and the handler takes this visitor.
                unsafe {
                    aeron_image_poll(image, Some(Visitor::<F>::fragment), (&raw mut *visitor).cast(), max)
                        as usize
                }
            })
        }
        if size <= MTU - 32 {
            return Ok(poll(self.image, self.backs_off, max, visit));
        }
        // What Aeron's fragment assembler does.
        let Self { image, whole, filled, .. } = self;
        Ok(poll(*image, false, 64, |fragment| {
            whole[*filled..][..fragment.len()].copy_from_slice(fragment);
            *filled = (*filled + fragment.len()) % size;
            if *filled == 0 {
                visit(whole);
            }
        }))
    }
}

impl Drop for Ipc {
    fn drop(&mut self) {
        if !self.publication.is_null() {
            let _ = self.send(1, 0);
        }
    }
}

pub fn ipc(case: &Case, part: Part) -> Result<Outcome> {
    let (is_sender, echoes) = (matches!(part, Part::Sender(_)), case.echoes(part));
    let (folder, channel) =
        (CString::new(folder(std::os::unix::process::parent_id()))?, CString::new(CHANNEL)?);
    let wait = |is_done: &mut dyn FnMut() -> Result<bool>| {
        while !is_done()? {
            thread::sleep(Duration::from_millis(1));
        }
        anyhow::Ok(())
    };
    let mut link = Ipc {
        publication: null_mut(),
        image: null_mut(),
        backs_off: backs_off(case),
        whole: vec![1; case.size],
        filled: 0,
    };
    // SAFETY: each call gets what the ones before it made, and nothing is closed before the process ends.
    unsafe {
        let (mut context, mut client, mut subscription) = (null_mut(), null_mut(), null_mut());
        check(aeron_context_init(&mut context))?;
        check(aeron_context_set_dir(context, folder.as_ptr()))?;
        check(aeron_context_set_pre_touch_mapped_memory(context, true))?;
        check(aeron_init(&mut client, context))?;
        check(aeron_start(client))?;
        if !is_sender || echoes {
            let (mut pending, stream) = (null_mut(), 1 + i32::from(is_sender));
            check(aeron_async_add_subscription(
                &mut pending,
                client,
                channel.as_ptr(),
                stream,
                None,
                null_mut(),
                None,
                null_mut(),
            ))?;
            wait(&mut || Ok(check(aeron_async_add_subscription_poll(&mut subscription, pending))? == 1))?;
        }
        if is_sender || echoes {
            let (mut pending, stream) = (null_mut(), 2 - i32::from(is_sender));
            check(aeron_async_add_exclusive_publication(&mut pending, client, channel.as_ptr(), stream))?;
            wait(&mut || {
                Ok(check(aeron_async_add_exclusive_publication_poll(&mut link.publication, pending))? == 1)
            })?;
            wait(&mut || Ok(aeron_exclusive_publication_is_connected(link.publication)))?;
        }
        if !subscription.is_null() {
            wait(&mut || Ok(aeron_subscription_image_count(subscription) > 0))?;
            link.image = aeron_subscription_image_at_index(subscription, 0);
        }
    }
    // The other side may still be mapping its terms.
    thread::sleep(Duration::from_millis(if is_sender { 200 } else { 0 }));
    play(case, part, link)
}

struct Rings {
    output: aeron_spsc_rb_t,
    input: aeron_spsc_rb_t,
    backs_off: bool,
    _mappings: [MmapRaw; 2],
}

impl Link for Rings {
    #[inline(always)]
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        // SAFETY: this is the ring's only writer, and a claim that succeeded has `size` bytes.
        unsafe {
            loop {
                match aeron_spsc_rb_try_claim(&mut self.output, 1, size) {
                    -1 => spin_loop(),
                    offset @ 1.. => {
                        fill(
                            slice::from_raw_parts_mut(self.output.buffer.add(offset as usize), size),
                            number,
                        );
                        aeron_spsc_rb_commit(&mut self.output, offset);
                        return Ok(());
                    }
                    status => bail!("Aeron's ring failed with {status}"),
                }
            }
        }
    }

    #[inline(always)]
    fn recv(&mut self, _: usize, max: usize, visit: impl FnMut(&[u8])) -> Result<bool> {
        fn poll<F: FnMut(&[u8])>(ring: &mut aeron_spsc_rb_t, backs_off: bool, max: usize, visit: F) -> bool {
            Visitor(visit, false).poll(backs_off, |visitor| {
                // SAFETY: this is the ring's only reader, and the handler takes this visitor.
                unsafe {
                    aeron_spsc_rb_read(ring, Some(Visitor::<F>::record), (&raw mut *visitor).cast(), max)
                }
            })
        }
        Ok(poll(&mut self.input, self.backs_off, max, visit))
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        let _ = self.send(1, 0);
    }
}

pub fn ring(scope: &Scope, case: &Case, part: Part) -> Result<Outcome> {
    // A message may take an eighth of the ring.
    let bytes = (8 * case.size).next_power_of_two().max(1 << 20) + 768;
    let open = |name| {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(scope.dir().join(scope.name(name)))?;
        file.set_len(bytes as u64)?;
        let (mapping, mut ring) = (MmapOptions::new().map_raw(&file)?, aeron_spsc_rb_t::default());
        mapping.advise(memmap2::Advice::PopulateWrite)?;
        // SAFETY: the mapping is `bytes` long, and lives as long as the ring.
        check(unsafe { aeron_spsc_rb_init(&mut ring, mapping.as_mut_ptr().cast(), bytes) })?;
        anyhow::Ok((ring, mapping))
    };
    let is_sender = matches!(part, Part::Sender(_));
    let (output, input) =
        if is_sender { (open("forth")?, open("back")?) } else { (open("back")?, open("forth")?) };
    play(
        case,
        part,
        Rings {
            output: output.0,
            input: input.0,
            backs_off: backs_off(case),
            _mappings: [output.1, input.1],
        },
    )
}
