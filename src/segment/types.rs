//! The table of message types that have been used on a segment. Whoever uses an id first fixes its
//! layout.

use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromZeros, IntoBytes};

use super::Place;
use super::layout::{self, MAX_TYPES, SLOTS, TYPE_KEYS, TypeDescription, description_offset};
use crate::message::MessageType;
use crate::sys::Region;
use crate::{Error, Message, Result, Untyped};

// Every access is relaxed: a key is the whole fact, and a description only words an error.
#[derive(Clone)]
pub(crate) struct Types {
    /// The first `SLOTS` bytes of the segment.
    region: Region,
    place: Place,
}

/// Where the search for an id starts. It goes on through the following entries, and wraps.
#[inline(always)]
const fn home(id: i32) -> usize {
    ((id as u32).wrapping_mul(0x9e37_79b1) >> (32 - MAX_TYPES.ilog2())) as usize
}

fn search(id: i32) -> impl Iterator<Item = usize> {
    (0..MAX_TYPES).map(move |step| (home(id) + step) % MAX_TYPES)
}

impl Types {
    pub(super) fn new(segment: &Region, place: &Place) -> Self {
        Self { region: segment.part(0, SLOTS), place: place.clone() }
    }

    /// Records the type, or checks it against what is recorded for its id. Nearly always this is one
    /// load and a comparison with a constant.
    #[inline(always)]
    pub fn check(&self, message: &MessageType) -> Result<()> {
        // SAFETY: `home` is below `MAX_TYPES`, and the keys lie within the region.
        let found = unsafe { self.region.atomic_unchecked(TYPE_KEYS + 8 * home(message.id)) }.load(Relaxed);
        if found == message.key() { Ok(()) } else { self.register(message) }
    }

    /// A payload of type `id` as a `T`, if it is one.
    #[inline(always)]
    pub fn view<'a, T: Message + ?Sized>(&self, id: i32, payload: &'a [u8]) -> Result<&'a T> {
        if T::TYPE.id != Untyped::ID {
            self.check(&T::TYPE)?;
        }
        let value = T::ref_from_bytes(payload).ok().filter(|_| T::TYPE.id == id || T::TYPE.id == Untyped::ID);
        value.ok_or_else(|| self.wrong_type(&T::TYPE, id, payload.len()))
    }

    #[cold]
    fn register(&self, message: &MessageType) -> Result<()> {
        for index in search(message.id) {
            let entry = self.region.atomic(TYPE_KEYS + 8 * index);
            let mut found = entry.load(Relaxed);
            if found == 0 {
                let Err(winner) = entry.compare_exchange(0, message.key(), Relaxed, Relaxed) else {
                    self.write_description(index, message);
                    return Ok(());
                };
                found = winner;
            }
            if found == message.key() {
                return Ok(());
            }
            if found >> 32 == message.id as u64 {
                let (id, theirs) = (message.id, self.description(index));
                let (text, align) = (layout::text(&theirs.text), theirs.align);
                return Err(self.place.mismatch(format_args!(
                    "knows type {id} as {} (aligned to {align}), and this program has {message} (aligned to {})",
                    text.escape_debug(),
                    message.align,
                )));
            }
        }
        Err(Error::Invalid(format!("{} already has {MAX_TYPES} message types, the most it can", self.place)))
    }

    fn write_description(&self, index: usize, message: &MessageType) {
        let mut description =
            TypeDescription { size: message.size() as u32, align: message.align as u32, text: [0; _] };
        description.text.iter_mut().zip(message.to_string().bytes()).for_each(|(into, byte)| *into = byte);
        self.region.store(description_offset(index), description.as_bytes());
    }

    fn description(&self, index: usize) -> TypeDescription {
        let mut description = TypeDescription::new_zeroed();
        self.region.load(description_offset(index), description.as_mut_bytes());
        description
    }

    /// The description of the type with this id, if `is_wanted` accepts its key.
    fn find(&self, id: i32, is_wanted: impl Fn(u64) -> bool) -> Option<String> {
        let index =
            search(id).find(|index| is_wanted(self.region.atomic(TYPE_KEYS + 8 * index).load(Relaxed)));
        index.map(|index| layout::text(&self.description(index).text))
    }

    /// The type with this key, for an error.
    pub fn text(&self, key: u64) -> String {
        let id = (key >> 32) as i32;
        let unknown = || format!("type {id} with other fields (fingerprint {:08x})", key as u32);
        self.find(id, |found| found == key).unwrap_or_else(unknown)
    }

    /// The type that has this id, for an error.
    pub fn text_of_id(&self, id: i32) -> String {
        self.find(id, |found| found >> 32 == id as u64).unwrap_or("unregistered".into())
    }

    /// The error for a message of type `id` and this size, where `wanted` was asked for.
    #[cold]
    pub fn wrong_type(&self, wanted: &MessageType, id: i32, bytes: usize) -> Error {
        let found = self.text_of_id(id);
        let cause = if id == wanted.id { "its size or alignment does not fit" } else { "it is not" };
        Error::wrong_type(format!(
            "a message on {:?} has type {id} ({}) and {bytes} bytes: {cause} the {wanted} (type {}) that was asked for\n  \
             receive it as its own type, or as `Untyped`",
            self.place.name(),
            found.escape_debug(),
            wanted.id,
        ))
    }
}
