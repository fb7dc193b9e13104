//! A first-in, first-out queue of byte strings of any size, from many senders to many receivers. A sender never
//! waits for memory: what does not fit spills to files. Python's `Queue` is made of it.

#[cfg_attr(not(feature = "binding"), allow(dead_code))]
pub(crate) mod layout;

#[cfg(feature = "binding")]
mod handle;
#[cfg(feature = "binding")]
mod receiver;
#[cfg(feature = "binding")]
mod sender;
#[cfg(feature = "binding")]
mod spill;

#[cfg(feature = "binding")]
pub use {
    handle::Spool,
    receiver::{Item, SpoolReceiver},
    sender::SpoolSender,
};
