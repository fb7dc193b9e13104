//! A decoded payload, as text and for JSON.

use std::fmt;

use serde::ser::{Serialize, SerializeMap, Serializer};

/// A decoded payload, or a part of one. It is shown with its text escaped.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Unsigned(u128),
    Signed(i128),
    Single(f32),
    Double(f64),
    Bool(bool),
    Text(String),
    /// An array or a slice.
    List(Vec<Value>),
    /// Named fields.
    Struct(Vec<(String, Value)>),
    /// A frame.
    Frame {
        /// Who built it.
        originator: u64,
        /// Its number.
        sequence: u64,
        /// Each message with its counter.
        entries: Vec<(Value, u32)>,
    },
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index| if index == 0 { "" } else { ", " };
        match self {
            Self::Unsigned(number) => write!(f, "{number}"),
            Self::Signed(number) => write!(f, "{number}"),
            Self::Single(number) => write!(f, "{number:?}"),
            Self::Double(number) => write!(f, "{number:?}"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::List(values) => {
                f.write_str("[")?;
                values
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, value)| write!(f, "{}{value}", comma(index)))?;
                f.write_str("]")
            }
            Self::Struct(fields) => {
                f.write_str("{")?;
                fields.iter().enumerate().try_for_each(|(index, (name, value))| {
                    write!(f, "{}{}: {value}", comma(index), name.escape_debug())
                })?;
                f.write_str("}")
            }
            Self::Frame { originator, sequence, entries } => {
                write!(f, "frame {sequence} of originator {originator}, with {} entries", entries.len())?;
                entries.iter().try_for_each(|(value, counter)| write!(f, "\n  {counter} x {value}"))
            }
        }
    }
}

/// A float that is not finite becomes text, since JSON has no such number.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Unsigned(number) => number.serialize(to),
            Self::Signed(number) => number.serialize(to),
            Self::Single(number) if number.is_finite() => number.serialize(to),
            Self::Double(number) if number.is_finite() => number.serialize(to),
            Self::Single(_) | Self::Double(_) => to.collect_str(self),
            Self::Bool(value) => value.serialize(to),
            Self::Text(text) => text.serialize(to),
            Self::List(values) => values.serialize(to),
            Self::Struct(fields) => to.collect_map(fields.iter().map(|(name, value)| (name, value))),
            Self::Frame { originator, sequence, entries } => {
                let mut frame = to.serialize_map(Some(3))?;
                frame.serialize_entry("originator", originator)?;
                frame.serialize_entry("sequence", sequence)?;
                frame.serialize_entry("entries", entries)?;
                frame.end()
            }
        }
    }
}
