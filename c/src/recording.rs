//! Reading a recording.

use std::ffi::c_char;

use ringshard::recording::{Entry, Recording};

use crate::arguments::{Out, close, handle, open};
use crate::error::{Failure, guard, rs_status};
use crate::message::rs_message;
use crate::options::{Options, path, rs_options};
use crate::receiver::rs_receiver;

/// Reads what `ringshard record` has written.
pub struct rs_recording(Recording);

/// A message of a recording.
#[repr(C)]
pub struct rs_recorded {
    /// Check it with rs_message_check.
    pub message: rs_message,
    pub sequence: u64,
    /// In nanoseconds since 1970. It never falls.
    pub time_ns: u64,
    /// The same, by its sender's stamp; or 0.
    pub stamp_ns: u64,
    /// The number of its sender's ring.
    pub sender: u32,
    pub sender_pid: u32,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_open(folder: *const c_char, out: *mut *mut rs_recording) -> rs_status {
    // SAFETY: the contract.
    unsafe { open(out, || Ok(rs_recording(Recording::open(path(folder, "folder")?)?))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_close(recording: *mut rs_recording) {
    // SAFETY: the contract.
    unsafe { close(recording) }
}

/// Gives the next message, which is valid until this recording's next call; or RS_EMPTY at the end. After RS_GAP or RS_CORRUPT,
/// which say what is missing, read on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_read(recording: *mut rs_recording, out: *mut rs_recorded) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, out) = unsafe { (handle(recording, "recording")?, Out::new(out, "out")?) };
        match this.0.read()? {
            Some(Entry::Message(found)) => out.set(rs_recorded {
                message: rs_message::new(
                    found.payload,
                    found.type_id,
                    found.of_type().map(|of| of.binding_key()),
                ),
                sequence: found.sequence,
                time_ns: found.time_ns,
                stamp_ns: found.stamp_ns.unwrap_or(0),
                sender: found.sender as u32,
                sender_pid: found.sender_pid,
            }),
            Some(Entry::Gap(gap)) => Err(Failure::Told(rs_status::RS_GAP, gap.to_string())),
            Some(Entry::Damage(damage)) => Err(Failure::Told(rs_status::RS_CORRUPT, damage.to_string())),
            _ => Err(Failure::Told(rs_status::RS_EMPTY, "the recording has no more".into())),
        }
    })
}

/// Makes the next message the first with this sequence or a later one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_seek_sequence(
    recording: *mut rs_recording,
    sequence: u64,
) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(recording, "recording") }?.0.seek_sequence(sequence)?))
}

/// Makes the next message the first at this time or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_seek_time(recording: *mut rs_recording, time_ns: u64) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(recording, "recording") }?.0.seek_time(time_ns)?))
}

/// Opens a receiver of the broadcast `name` that reads its recording from `sequence` on and then the live ring, with each message once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recording_catch_up(
    folder: *const c_char,
    sequence: u64,
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_receiver,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let (folder, options) = unsafe { (path(folder, "folder")?, Options::new(name, options)?) };
        Ok(rs_receiver::new(Recording::open(folder)?.catch_up(&options.broadcast(), sequence)?))
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}
