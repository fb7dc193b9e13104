//! Fields that not every bit pattern is valid for. They are stored as plain numbers and bytes, and checked when read.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Field, Layout};
use crate::{Error, Result};

/// A type with a few values, each of which has a number: `bool`, and the enums that are named in
/// [`message!`](crate::message!).
#[diagnostic::on_unimplemented(note = "name the enum in `message!(enum {Self}: u8 {{ .. }})`")]
pub trait Enum: Sized {
    /// The number's type.
    type Repr: Field + Copy + fmt::Display;
    #[doc(hidden)]
    const FIELDS: Layout = Self::Repr::FIELDS;
    #[doc(hidden)]
    fn to_repr(self) -> Self::Repr;
    #[doc(hidden)]
    fn from_repr(number: Self::Repr) -> Option<Self>;
}

impl Enum for bool {
    type Repr = u8;
    const FIELDS: Layout = Layout::scalar::<Self>("bool");

    #[inline]
    fn to_repr(self) -> u8 {
        self.into()
    }

    #[inline]
    fn from_repr(number: u8) -> Option<Self> {
        (number <= 1).then_some(number == 1)
    }
}

/// A `bool` or a C-like enum as a [`Field`]. The channel records an enum as its number, so a later program may add
/// variants, which are an error from [`get`](Self::get) in this one.
///
/// ```
/// use ringshard::message::Checked;
///
/// #[derive(Debug, PartialEq)]
/// enum Side { Buy = 1, Sell = 2 }
/// ringshard::message!(enum Side: u8 { Buy, Sell });
///
/// assert_eq!(Checked::new(Side::Sell).get()?, Side::Sell);
/// let unknown: Checked<Side> = ringshard::zerocopy::transmute!(3_u8);
/// assert!(unknown.get().is_err());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub struct Checked<T: Enum>(T::Repr);

impl<T: Enum> Checked<T> {
    /// Stores `value`. So does `value.into()`.
    #[inline]
    pub fn new(value: T) -> Self {
        Self(value.to_repr())
    }

    /// The value, or [`Error::Invalid`] if the number stands for none.
    #[inline]
    pub fn get(self) -> Result<T> {
        let invalid = || Error::Invalid(format!("{} is no value of {}", self.0, std::any::type_name::<T>()));
        T::from_repr(self.0).ok_or_else(invalid)
    }
}

impl<T: Enum> From<T> for Checked<T> {
    #[inline]
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: Enum> Field for Checked<T> {
    const FIELDS: Layout = T::FIELDS;
}

impl<T: Enum> Clone for Checked<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Enum> Copy for Checked<T> {}

impl<T: Enum> PartialEq for Checked<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes() == other.0.as_bytes()
    }
}

impl<T: Enum> Eq for Checked<T> {}

impl<T: Enum + fmt::Debug> fmt::Debug for Checked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match T::from_repr(self.0) {
            Some(value) => value.fmt(f),
            None => write!(f, "<invalid {}>", self.0),
        }
    }
}

/// Up to `N` bytes of UTF-8 as a [`Field`], padded with zeros. It is C's `char[N]` and NumPy's `SN`, and agrees with `[u8; N]`.
///
/// ```
/// use ringshard::message::Text;
///
/// assert_eq!(Text::<8>::new("EURUSD")?.get()?, "EURUSD");
/// assert!(Text::<4>::new("EURUSD").is_err());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Fails with [`Error::Invalid`] if `text` is too long, or has a zero byte.
    pub fn new(text: &str) -> Result<Self> {
        if text.len() > N || text.contains('\0') {
            return Err(Error::Invalid(format!("{text:?} is not up to {N} bytes without a zero")));
        }
        let mut padded = [0; N];
        padded[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self(padded))
    }

    /// A copy of the text before the first zero, or [`Error::Invalid`] if that is not UTF-8. It is a copy so that no peer
    /// can change it after the check.
    pub fn get(&self) -> Result<String> {
        String::from_utf8(self.as_bytes().to_vec())
            .map_err(|cause| Error::Invalid(format!("the text {self:?} is not UTF-8: {cause}")))
    }

    /// The bytes before the first zero, in place and unchecked.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }
}

impl<const N: usize> Field for Text<N> {
    const FIELDS: Layout = Layout::scalar::<u8>("char").array(N);
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.as_bytes().escape_ascii())
    }
}
