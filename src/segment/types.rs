//! The table of message types that have been used on a segment. Whoever uses an id first fixes its layout: for good or, in
//! a channel of version 2, [while it is in use](super::type_users).

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::layout::{Appendix, MAX_TYPES, Status, TYPE_KEYS};
use super::type_users::TypeUsers;
use super::{Kind, Segment, SlotToken, descriptions};
use crate::message::description::Description;
use crate::message::{BufferHandle, MessageType};
use crate::sys::Region;
use crate::wait::{Deadline, retry};
use crate::{Error, Message, Result, Untyped};

/// A receiver that is attaching seems for a moment to have a message unread, and a text is written a moment after its key.
const SETTLING: Deadline = Deadline::After(Duration::from_millis(10));

/// Returns whether no message of this type is unread, or can be received any more.
pub(crate) type Retire = fn(&Segment, i32) -> Result<bool>;

/// One peer's view of the table. A key is the whole fact, so every access to one is relaxed.
#[derive(Clone)]
pub(crate) struct Types {
    /// The keys that need no further check, by index: this peer's row if it has one, and otherwise the segment's.
    used: Region,
    segment: Arc<Segment>,
    user: Option<Arc<User>>,
}

struct User {
    users: TypeUsers,
    retire: Retire,
    /// The keys that it has only forwarded. Adopting takes the lock too, since a peer's messages may be on several threads.
    forwarded: Mutex<Vec<u64>>,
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
    /// For a segment whose layouts are fixed for good.
    pub fn fixed(segment: &Arc<Segment>) -> Self {
        Self { used: segment.region.part(TYPE_KEYS, 8 * MAX_TYPES), segment: segment.clone(), user: None }
    }

    /// For a channel's peer, before it is attached.
    pub fn of_peer(segment: &Arc<Segment>, token: &SlotToken, retire: Retire) -> Result<Self> {
        let Some(appendix) = segment.header.appendix() else { return Ok(Self::fixed(segment)) };
        let (row_bytes, row) = (Appendix::ROW_BYTES, appendix.row(token.slot()));
        segment.allocate(appendix.layouts(), row + row_bytes - appendix.layouts())?;
        let users = TypeUsers {
            layouts: segment.region.part(appendix.layouts(), row_bytes),
            rows: segment.region.part(appendix.row(0), segment.header.slots() * row_bytes),
            row: segment.region.part(row, row_bytes),
        };
        users.clear();
        users.layouts.prefault();
        let used = users.row.clone();
        Ok(Self {
            used,
            segment: segment.clone(),
            user: Some(Arc::new(User { users, retire, forwarded: Mutex::default() })),
        })
    }

    #[cfg(feature = "binding")]
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Records the type, or checks it against what is recorded for its id. Nearly always this is one
    /// load and a comparison with a constant.
    #[inline(always)]
    pub fn check(&self, message: &MessageType) -> Result<()> {
        // SAFETY: `home` is below `MAX_TYPES`, and the region has as many words.
        let found = unsafe { self.used.atomic_unchecked(8 * home(message.id)) }.load(Relaxed);
        if found == message.key() { Ok(()) } else { self.register_type(message) }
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
    fn register_type(&self, message: &MessageType) -> Result<()> {
        if self.is_using(message.key()) { Ok(()) } else { self.register(&message.into()) }
    }

    pub fn is_using(&self, key: u64) -> bool {
        self.index_of((key >> 32) as i32)
            .is_some_and(|index| self.used.atomic(8 * index).load(Relaxed) == key)
    }

    fn first_key(&self, index: usize) -> u64 {
        self.segment.region.atomic(TYPE_KEYS + 8 * index).load(Relaxed)
    }

    fn index_of(&self, id: i32) -> Option<usize> {
        let keys = search(id).map(|index| (index, self.first_key(index)));
        keys.take_while(|(_, key)| *key != 0).find(|(_, key)| key >> 32 == id as u64).map(|(index, _)| index)
    }

    /// As [`check`](Self::check), and slower.
    fn register(&self, wanted: &Description) -> Result<()> {
        let Segment { region, place, file, header, origin, .. } = &*self.segment;
        let may_drop_or_repeat = [Kind::Broadcast, Kind::WorkQueue, Kind::Service].map(|kind| kind as u32);
        if may_drop_or_repeat.contains(&header.kind) && BufferHandle::is_in(&wanted.text) {
            return Err(Error::Invalid(format!(
                "{place} may drop or repeat a message, so it cannot carry a pool's buffer\n  send that on a queue"
            )));
        }
        let is_entry = |index: &usize| {
            let taken =
                region.atomic(TYPE_KEYS + 8 * index).compare_exchange(0, wanted.key, Relaxed, Relaxed);
            taken.err().is_none_or(|key| key >> 32 == wanted.key >> 32)
        };
        let full =
            || Error::Invalid(format!("{place} already has {MAX_TYPES} message types, the most it can"));
        let index = search(wanted.id()).find(is_entry).ok_or_else(full)?;
        match &self.user {
            None if self.first_key(index) == wanted.key => {}
            None => return Err(self.mismatch(index, wanted, "")),
            Some(_) if !origin.is_here() => return Err(Error::Forked),
            Some(user) => self.adopt(user, index, wanted)?,
        }
        // Without the text, only programs that know the type can use it.
        let _ = descriptions::write(file, header, index, wanted);
        Ok(())
    }

    fn adopt(&self, user: &User, index: usize, wanted: &Description) -> Result<()> {
        let (segment, slots) = (&self.segment, 0..self.segment.header.slots());
        let _adopting = user.forwarded.lock().unwrap_or_else(PoisonError::into_inner);
        match self.used.atomic(8 * index).load(Relaxed) {
            0 => {}
            key if key == wanted.key => return Ok(()),
            _ => return Err(self.mismatch(index, wanted, "; this handle has used the former")),
        }
        user.users.adopt(index, self.first_key(index), wanted.key, |old| {
            segment.probe(&slots)?;
            // Nothing is known of an external peer's types.
            let uses = |&slot: &usize| match segment.state(slot).status() {
                Status::Attached => user.users.is_used_by(slot, index, old),
                status => status == Status::External,
            };
            for slot in segment.used(&slots).filter(uses) {
                segment.await_if_dying(slot)?;
                if uses(&slot) {
                    return Err(self.mismatch(
                        index,
                        wanted,
                        &format!("; {} uses the former", segment.describe(slot)),
                    ));
                }
            }
            let retired = retry(SETTLING, || Ok((user.retire)(segment, wanted.id())?.then_some(())))?;
            retired.ok_or_else(|| self.mismatch(index, wanted, "; a message of the former is unread"))
        })
    }

    /// Records a type that this program does not know, in place of any that this peer has forwarded under its id.
    pub fn register_forwarded(&self, wanted: &Description) -> Result<()> {
        let Some(user) =
            self.user.as_ref().filter(|_| self.segment.origin.is_here() && !self.is_using(wanted.key))
        else {
            return self.register(wanted);
        };
        let forwarded = || user.forwarded.lock().unwrap_or_else(PoisonError::into_inner);
        if forwarded().extract_if(.., |key| *key >> 32 == wanted.key >> 32).count() > 0 {
            self.index_of(wanted.id()).into_iter().for_each(|index| user.users.give_up(index));
        }
        self.register(wanted).map(|()| forwarded().push(wanted.key))
    }

    fn mismatch(&self, index: usize, ours: &Description, why: &str) -> Error {
        let (text, align) = self.read(index).map_or((String::new(), 0), |theirs| (theirs.text, theirs.align));
        self.segment.place.mismatch(format_args!(
            "knows type {} as {} (aligned to {align}), and this program has {} (aligned to {}){why}",
            ours.id(),
            text.escape_debug(),
            ours.text.escape_debug(),
            ours.align,
        ))
    }

    fn read(&self, index: usize) -> Option<Description> {
        descriptions::read(&self.segment.file, &self.segment.header, index).ok()
    }

    /// The key that the unread messages with this id have, unless an external peer sent them.
    pub fn key_of(&self, id: i32) -> Option<u64> {
        let index = self.index_of(id)?;
        let first_key = self.first_key(index);
        // Whoever recorded the key has allocated the layouts.
        let layout =
            |appendix: Appendix| self.segment.region.atomic(appendix.layouts() + 8 * index).load(Relaxed);
        Some(match &self.user {
            Some(user) => user.users.present_key(index, first_key),
            None => Appendix::present_key(first_key, self.segment.header.appendix().map_or(0, layout)),
        })
    }

    /// Their type. In version 1 a long text is cut short.
    pub fn describe(&self, id: i32) -> Option<Description> {
        let index = self.index_of(id)?;
        let whole = retry(SETTLING, || Ok(self.read(index).filter(Description::is_whole)));
        whole.ok().flatten().or_else(|| self.read(index))
    }

    /// Whether a type that has been used here has a pool's buffer in it. `known` caches the answer for a count of types.
    pub fn has_buffer_handles(&self, known: &mut (usize, bool)) -> bool {
        let used = || (0..MAX_TYPES).filter(|index| self.first_key(*index) != 0);
        if known.0 != used().count() {
            let texts = Vec::from_iter(used().map(|index| self.read(index).filter(Description::is_whole)));
            let has_one = texts.iter().flatten().any(|found| BufferHandle::is_in(&found.text));
            *known = (texts.len(), has_one);
        }
        known.1
    }

    /// The type with this key, for an error.
    pub fn text(&self, key: u64) -> String {
        let id = (key >> 32) as i32;
        let found = self.index_of(id).and_then(|index| self.read(index)).filter(|found| found.key == key);
        found.map_or_else(
            || format!("type {id} with other fields (fingerprint {:08x})", key as u32),
            |found| found.text,
        )
    }

    /// The type that has this id, for an error.
    pub fn text_of_id(&self, id: i32) -> String {
        self.index_of(id).and_then(|index| self.read(index)).map_or("unregistered".into(), |found| found.text)
    }

    /// The error for a message of type `id` and this size, where `wanted` was asked for.
    #[cold]
    pub fn wrong_type(&self, wanted: &MessageType, id: i32, bytes: usize) -> Error {
        let found = self.text_of_id(id);
        let cause = if id == wanted.id { "its size or alignment does not fit" } else { "it is not" };
        Error::wrong_type(format!(
            "a message on {:?} has type {id} ({}) and {bytes} bytes: {cause} the {wanted} (type {}) that was asked for\n  \
             receive it as its own type, or as `Untyped`",
            self.segment.place.name(),
            found.escape_debug(),
            wanted.id,
        ))
    }
}
