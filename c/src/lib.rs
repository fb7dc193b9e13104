//! The C library. `include/ringshard.h` is generated from it, so an exported item's comment is written for C.
//!
//! Every exported function has the same contract, which the header states once: a pointer is null, or valid for what its type and the
//! function's comment say. Each `unsafe` block that cites "the contract" rests on that.

#![allow(unsafe_code, reason = "this is the boundary")]
#![allow(non_camel_case_types, missing_debug_implementations, reason = "these are C's types")]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated once")]

mod arguments;
mod cancel;
mod error;
mod group;
mod message;
mod options;
mod receiver;
mod recording;
mod sender;
mod service;
mod table;
mod types;
mod work;

/// The ABI of this header: its major version in the high half, and in the low a count that rises with each addition.
pub const RS_ABI_VERSION: u32 = 0x0001_0000;

/// The ABI of the library that is loaded. A program can use it if the high half is that of RS_ABI_VERSION and the low no less.
#[unsafe(no_mangle)]
pub extern "C" fn rs_abi_version() -> u32 {
    RS_ABI_VERSION
}
