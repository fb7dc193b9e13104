//! A type's fields as text, such as `{id:u64,price:f64}`, built while compiling.

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const MAX_TEXT_BYTES: usize = 8192;

/// The names and types of a value's fields, in order. [`message!`](crate::message!) makes it.
///
/// ```
/// use ringshard::message::Field;
///
/// assert_eq!(<[f32; 3]>::FIELDS.as_str(), "[f32;3]");
/// ```
#[derive(Clone, Copy)]
pub struct Layout {
    text: [u8; MAX_TEXT_BYTES],
    text_len: usize,
    /// Of the fixed part.
    pub(super) size: usize,
    pub(super) align: usize,
    /// Whether it ends in a slice.
    pub(super) open: bool,
    /// The size of that slice's elements.
    item_bytes: usize,
}

impl Layout {
    const EMPTY: Self =
        Self { text: [0; MAX_TEXT_BYTES], text_len: 0, size: 0, align: 1, open: false, item_bytes: 0 };

    /// The layout as text. Two programs agree on a type if their texts and alignments are equal.
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.text.split_at(self.text_len).0) {
            Ok(text) => text,
            Err(_) => unreachable!(),
        }
    }

    const fn push(mut self, text: &str) -> Self {
        assert!(
            self.text_len + text.len() <= MAX_TEXT_BYTES,
            "the field names of a message may take 8,192 bytes"
        );
        self.text.split_at_mut(self.text_len).1.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
        self.text_len += text.len();
        self
    }

    const fn push_number(mut self, number: usize) -> Self {
        if number >= 10 {
            self = self.push_number(number / 10);
        }
        self.push("0123456789".split_at(number % 10).1.split_at(1).0)
    }

    pub(super) const fn scalar<T>(name: &str) -> Self {
        Self { size: size_of::<T>(), align: align_of::<T>(), ..Self::EMPTY.push(name) }
    }

    #[cfg(feature = "binding")]
    pub(super) fn described(text: &str, size: usize, align: usize, open: bool) -> Option<Self> {
        (text.len() <= MAX_TEXT_BYTES).then(|| Self { size, align, open, ..Self::EMPTY.push(text) })
    }

    /// `inner` between two texts, as the end of a value with `size` fixed bytes.
    pub(super) const fn around(before: &str, inner: &Self, after: &str, size: usize) -> Self {
        Self {
            size,
            align: inner.align,
            open: true,
            ..Self::EMPTY.push(before).push(inner.as_str()).push(after)
        }
    }

    pub(super) const fn array(&self, len: usize) -> Self {
        Self { open: false, ..Self::around("[", self, ";", len * self.size).push_number(len).push("]") }
    }

    #[doc(hidden)]
    pub const fn begin() -> Self {
        Self::EMPTY
    }

    /// The size of the field that `_project` names.
    #[doc(hidden)]
    pub const fn size_of<S: ?Sized, F>(_project: fn(&S) -> &F) -> usize {
        size_of::<F>()
    }

    /// Whether the tail that `_tail` names keeps a struct a multiple of the alignment of the field that `_field` names.
    #[doc(hidden)]
    pub const fn steps_by<S: ?Sized, F, T: Field + ?Sized>(
        _field: fn(&S) -> &F,
        _tail: fn(&S) -> &T,
    ) -> bool {
        T::FIELDS.item_bytes.is_multiple_of(align_of::<F>())
    }

    /// Adds a field. `_project` only names its type.
    #[doc(hidden)]
    pub const fn field<S: ?Sized, F: Field + ?Sized>(self, name: &str, _project: fn(&S) -> &F) -> Self {
        let field = F::FIELDS;
        let text =
            self.push(if self.text_len == 0 { "{" } else { "," }).push(name).push(":").push(field.as_str());
        Self { size: self.size + field.size, open: field.open, item_bytes: field.item_bytes, ..text }
            .aligned(field.align)
    }

    #[doc(hidden)]
    pub const fn end(self) -> Self {
        self.push(if self.text_len == 0 { "{}" } else { "}" })
    }

    #[doc(hidden)]
    pub const fn aligned(self, align: usize) -> Self {
        Self { align: if align > self.align { align } else { self.align }, ..self }
    }
}

/// What a message can be made of: numbers, arrays, a trailing slice, [`Checked`](super::Checked), [`Text`](super::Text),
/// [`PodAs`](super::PodAs), and structs that were named in [`message!`](crate::message!).
///
/// ```
/// use ringshard::message::Field;
/// use zerocopy::{FromBytes, Immutable, IntoBytes};
///
/// #[derive(FromBytes, IntoBytes, Immutable)]
/// #[repr(C)]
/// struct Point { x: f32, y: f32 }
/// ringshard::message!(Point { x, y }); // no type id: a field, and not a message by itself
///
/// assert_eq!(<[Point; 2]>::FIELDS.as_str(), "[{x:f32,y:f32};2]");
/// ```
pub trait Field: FromBytes + IntoBytes + Immutable {
    /// Its fields.
    const FIELDS: Layout;
}

macro_rules! scalars {
    ($($scalar:ident)*) => {$(
        impl Field for $scalar {
            const FIELDS: Layout = Layout::scalar::<Self>(stringify!($scalar));
        }
    )*};
}
scalars!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize f16 bf16 f32 f64);

impl<T: Field, const N: usize> Field for [T; N] {
    const FIELDS: Layout = Layout { size: size_of::<Self>(), ..T::FIELDS.array(N) };
}

impl<T: Field> Field for [T] {
    const FIELDS: Layout = Layout { item_bytes: size_of::<T>(), ..Layout::around("[", &T::FIELDS, "]", 0) };
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}
