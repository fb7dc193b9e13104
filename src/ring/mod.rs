//! Rings of records, and waiting on them.
//!
//! A lane has one sender and one receiver. A broadcast ring has one sender and a cursor for each
//! receiver. Both hold the same records, so one [`Writer`] and one [`Reader`] serve both; they
//! differ only in how the writer learns what it may overwrite. A group's ranks go round a ring of two sheets
//! in [`Lockstep`].

#![allow(unsafe_code)]

mod accord;
mod arena;
mod bell;
mod broadcast;
mod cursor;
mod data;
mod follower;
pub(crate) mod interrupt;
#[cfg(any(feature = "shard", loom))]
mod journal;
mod lane;
pub(crate) mod layout;
mod lockstep;
#[cfg(all(test, loom))]
mod loom;
mod pins;
mod reader;
#[cfg(any(feature = "binding", loom))]
mod shelf;
#[cfg(any(feature = "binding", loom))]
mod stamps;
mod wait;
mod work;
mod writer;

pub(crate) use accord::Accord;
pub(crate) use arena::{Arena, Part};
pub(crate) use bell::Bell;
pub(crate) use broadcast::BroadcastRing;
pub(crate) use data::{Damage, Record};
pub(crate) use follower::Follower;
#[cfg(any(feature = "shard", loom))]
pub(crate) use journal::{Journal, Store};
pub(crate) use lane::Lane;
pub(crate) use lockstep::Lockstep;
pub(crate) use pins::Pinned;
pub(crate) use reader::{Reader, Taken};
pub use wait::{Canceller, Wait};
pub(crate) use wait::{Look, Patience, Waiter};
pub(crate) use work::{Held, Offer, Seeker};
pub(crate) use writer::{Reserved, Writer};
#[cfg(any(feature = "binding", loom))]
pub(crate) use {
    shelf::Shelf,
    stamps::{Found, Hand, Stamped, Stamps, Trails},
};
