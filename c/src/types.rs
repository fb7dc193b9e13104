//! Message types, from the tables that `RS_MESSAGE` makes.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use ringshard::message::MessageType;

use crate::arguments::{input, null, text};
use crate::error::{Result, invalid};

const BUILT_IN_IDS: std::ops::Range<i32> =
    MessageType::FIRST_BUILT_IN_ID..MessageType::FIRST_BUILT_IN_ID + (1 << 16);
const MAX_DEPTH: usize = 32;
const MAX_TEXT_BYTES: usize = 8192;

/// A struct's field. It starts where the one before ends.
#[repr(C)]
pub struct rs_field {
    pub name: *const c_char,
    pub of: *const rs_type,
    /// An array's length, or 0.
    pub count: u32,
    /// Zero.
    pub reserved: u32,
}

/// A message type: RS_TYPE(name) for one value, RS_SLICE(name) for any number. RS_MESSAGE defines both. A language without
/// macros fills one in, with a null `cache`, and never changes it. Any thread may use it.
#[repr(C)]
pub struct rs_type {
    pub name: *const c_char,
    /// Null for a number.
    pub fields: *const rs_field,
    pub field_count: u32,
    pub id: i32,
    pub size: u32,
    pub align: u32,
    pub is_slice: bool,
    /// Zero.
    pub reserved: u32,
    /// The library's.
    pub cache: *mut c_void,
}

/// A type that has been checked.
pub(crate) struct Type {
    pub of: MessageType,
    pub size: usize,
    pub is_slice: bool,
}

impl Type {
    #[inline(always)]
    pub fn has_size(&self, bytes: usize) -> bool {
        bytes == self.size || self.is_slice && bytes.is_multiple_of(self.size)
    }

    #[inline(always)]
    pub fn check_size(&self, bytes: usize) -> Result {
        if self.has_size(bytes) { Ok(()) } else { Err(self.wrong_size(bytes)) }
    }

    #[cold]
    fn wrong_size(&self, bytes: usize) -> crate::error::Failure {
        let remedy = if self.is_slice { "" } else { "\n  for several, use RS_SLICE" };
        invalid(format!("{} has {} bytes, so a message cannot have {bytes}{remedy}", self.of, self.size))
    }
}

/// Nothing for null, or for a type that has not been used yet.
#[inline(always)]
pub(crate) unsafe fn cached(described: *mut rs_type) -> Option<&'static Type> {
    // Acquire: pairs with `wanted`.
    // SAFETY: the contract, by which only atomics touch the cache. It is null, or was leaked by `intern`.
    unsafe {
        AtomicPtr::from_ptr(&raw mut (*NonNull::new(described)?.as_ptr()).cache)
            .load(Acquire)
            .cast::<Type>()
            .as_ref()
    }
}

/// Nothing for null, which stands for any type.
#[inline(always)]
pub(crate) unsafe fn wanted(described: *mut rs_type) -> Result<Option<&'static Type>> {
    // SAFETY: as in `cached`.
    unsafe {
        match cached(described) {
            None if !described.is_null() => {
                let known = intern(described)?;
                // Release: pairs with `cached`.
                AtomicPtr::from_ptr(&raw mut (*described).cache)
                    .store(std::ptr::from_ref(known).cast_mut().cast(), Release);
                Ok(Some(known))
            }
            known => Ok(known),
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn required(described: *mut rs_type) -> Result<&'static Type> {
    // SAFETY: the contract.
    unsafe { wanted(described) }?.ok_or_else(|| null("type"))
}

/// Each translation unit has its own copy of a table, and all get one `Type`.
#[cold]
unsafe fn intern(described: *const rs_type) -> Result<&'static Type> {
    type Key = (i32, String, u32, bool);
    static KNOWN: Mutex<BTreeMap<Key, &'static Type>> = Mutex::new(BTreeMap::new());
    // SAFETY: the contract. The cache, which another thread may be writing, is not read.
    let (rs_type { name, fields, id, size, align, is_slice, .. }, layout) =
        unsafe { (read(described), layout(described, 0)?) };
    // SAFETY: the contract.
    let name = if fields.is_null() { "" } else { unsafe { text(name, "a type's name") }? };
    if !fields.is_null() && BUILT_IN_IDS.contains(&id) {
        return Err(invalid(format!("{name} has the id {id}, which is one of ringshard's own")));
    }
    // A fork may have left it locked.
    let mut known = None;
    ringshard::binding::retry(std::time::Duration::from_secs(1), || {
        known = KNOWN.try_lock().ok();
        known.is_some()
    });
    let key = (id, format!("{name}{layout}"), align, is_slice);
    if let Some(known) = known.as_ref().and_then(|known| known.get(&key)) {
        return Ok(known);
    }
    let of = MessageType::leak(id, &layout, size as usize, align as usize, is_slice).filter(|_| size > 0).ok_or_else(|| {
        invalid(format!("{name} needs an id from 1 on, a size, and an alignment up to 64; it has {id}, {size} and {align}"))
    })?;
    let made =
        Box::leak(Box::new(Type { of: of.named(name.to_owned().leak()), size: size as usize, is_slice }));
    if let Some(known) = &mut known {
        known.insert(key, made);
    }
    Ok(made)
}

/// A copy without the cache.
unsafe fn read(from: *const rs_type) -> rs_type {
    // SAFETY: the contract, and the caller has refused null.
    unsafe {
        let rs_type { name, fields, field_count, id, size, align, is_slice, reserved, .. } = *from;
        rs_type {
            name,
            fields,
            field_count,
            id,
            size,
            align,
            is_slice,
            reserved,
            cache: std::ptr::null_mut(),
        }
    }
}

/// The text that Rust's `message!` and NumPy's dtype give the same struct, such as `{id:u64,price:f64}`.
unsafe fn layout(described: *const rs_type, depth: usize) -> Result<String> {
    // SAFETY: the contract, for the type and all that it points to.
    let (described, name, fields) = unsafe {
        let described = read(described);
        let fields = input(described.fields, described.field_count as usize, "a type's fields")?;
        let name = text(described.name, "a type's name")?;
        (described, name, fields)
    };
    if described.reserved != 0 || fields.iter().any(|field| field.reserved != 0) {
        return Err(invalid(format!("{name} has a reserved field that is not zero\n  upgrade ringshard")));
    } else if described.fields.is_null() {
        return Ok(if name == "char" { "u8" } else { name }.into());
    }
    let (mut parts, mut end) = (Vec::new(), 0_u64);
    for field in fields {
        if field.of.is_null() || depth == MAX_DEPTH {
            return Err(invalid(format!(
                "a field of {name} has no type, or nests more than {MAX_DEPTH} deep"
            )));
        }
        // SAFETY: as above.
        let (label, of, item) =
            unsafe { (text(field.name, "a field's name")?, read(field.of), layout(field.of, depth + 1)?) };
        if !end.is_multiple_of(of.align.into()) {
            return Err(invalid(format!(
                "{name} has padding before `{label}`\n  reorder its fields, or add one"
            )));
        }
        end = end.saturating_add(u64::from(of.size) * u64::from(field.count.max(1)));
        parts.push(match field.count {
            0 => format!("{label}:{item}"),
            // SAFETY: as above.
            count if unsafe { text(of.name, "a type's name") }? == "char" => {
                format!("{label}:[char;{count}]")
            }
            count => format!("{label}:[{item};{count}]"),
        });
    }
    let text = format!("{{{}}}", parts.join(","));
    if end != u64::from(described.size) {
        Err(invalid(format!(
            "{name} has {} bytes, and its fields {end}\n  add a field for the padding",
            described.size
        )))
    } else if text.len() > MAX_TEXT_BYTES {
        Err(invalid(format!("the field names of {name} take more than {MAX_TEXT_BYTES} bytes")))
    } else {
        Ok(text)
    }
}
