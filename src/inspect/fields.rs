//! Decodes a payload from a layout that is given as text.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::Serialize;
use zerocopy::FromBytes;

use super::TypeInfo;
use super::value::Value;
use crate::message::Frame;
use crate::segment::layout;
use crate::{Error, Result};

type Column = (String, usize, String);

const MAX_DEPTH: usize = 16;
const MAX_BYTES: usize = 1 << 30;

/// A message's layout: a number such as `f32`, a `bool`, text as `[char;N]`, `[T;N]`, a trailing `[T]`, or fields such as
/// `id:u64,price:f64`, in braces if nested. Fields are aligned as in C.
///
/// ```
/// let fields: ringshard::inspect::Fields = "id:u16,sizes:[u8;2]".parse()?;
/// assert_eq!(fields.decode(&[7, 0, 1, 2]).unwrap().to_string(), "{id: 7, sizes: [1, 2]}");
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fields {
    form: Form,
    /// Of the fixed part.
    size: usize,
    align: usize,
}

#[derive(Clone, Debug)]
enum Form {
    /// `u`, `i` or `f`; `b` for a bfloat16, `?` for a bool, and `c` for a byte of text.
    Number(char),
    /// A slice has no length.
    List(Box<Fields>, Option<usize>),
    /// Each field with its name and offset.
    Struct(Vec<(String, usize, Fields)>),
    Frame(Box<Fields>),
}

/// Each method consumes what it parses, and leaves the text at the fault if it returns nothing.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let word;
        (word, self.0) = text
            .split_at(text.find(|c: char| !c.is_alphanumeric() && !"_#".contains(c)).unwrap_or(text.len()));
        word
    }

    fn value(&mut self, depth: usize) -> Option<Fields> {
        let depth = depth.checked_sub(1)?;
        if self.eat("{").is_some() {
            return self.fields(depth).filter(|_| self.eat("}").is_some());
        }
        if self.eat("[").is_some() {
            let element = self.value(depth).filter(|element| !element.is_open())?;
            let len = if self.eat(";").is_some() {
                Some(self.word().parse().ok().filter(|&len| len > 0)?)
            } else {
                None
            };
            let size = element.size.checked_mul(len.unwrap_or(0)).filter(|&size| size <= MAX_BYTES)?;
            self.eat("]")?;
            return Some(Fields { size, align: element.align, form: Form::List(Box::new(element), len) });
        }
        let mut ahead = Parser(self.0);
        let (class, size) = match ahead.word() {
            "bool" => ('?', 1),
            "char" => ('c', 1),
            "bf16" => ('b', 2),
            word => match word.split_at_checked(1)? {
                ("u" | "i", "size") => (word.chars().next()?, 8),
                ("u" | "i", bits @ ("8" | "128")) | ("u" | "i" | "f", bits @ ("16" | "32" | "64")) => {
                    (word.chars().next()?, bits.parse::<usize>().ok()? / 8)
                }
                _ => return None,
            },
        };
        self.0 = ahead.0;
        Some(Fields { form: Form::Number(class), size, align: size })
    }

    fn fields(&mut self, depth: usize) -> Option<Fields> {
        let (mut fields, mut size, mut align) = (Vec::new(), 0_usize, 1);
        loop {
            let name = Some(self.word()).filter(|name| !name.is_empty())?;
            self.eat(":")?;
            let field = self.value(depth)?;
            let (offset, is_open) = (size.next_multiple_of(field.align), field.is_open());
            (size, align) =
                (Some(offset + field.size).filter(|&size| size <= MAX_BYTES)?, field.align.max(align));
            fields.push((name.to_owned(), offset, field));
            if is_open || self.eat(",").is_none() {
                let size = if is_open { size } else { size.next_multiple_of(align) };
                return Some(Fields { form: Form::Struct(fields), size, align });
            }
        }
    }
}

impl FromStr for Fields {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser(text);
        let has_names = text.contains(':') && !text.trim_start().starts_with(['{', '[']);
        let fields = if has_names { parser.fields(MAX_DEPTH) } else { parser.value(MAX_DEPTH) };
        fields.filter(|_| parser.0.trim().is_empty()).ok_or_else(|| {
            let (place, example) = (text.len() - parser.0.len(), "id:u64,price:f64,tags:[u8;4]");
            Error::Invalid(format!(
                "cannot read the layout {text:?} after {:?}\n  write it like {example}",
                &text[..place]
            ))
        })
    }
}

impl Fields {
    /// The layout that a segment records for a type, unless that was cut short.
    pub fn of(info: &TypeInfo) -> Option<Self> {
        Self::of_layout(&info.layout, info.align)
    }

    /// The same from a type's text, such as `Tick{id:u64,price:f64}`, and its alignment.
    pub fn of_layout(layout: &str, align: usize) -> Option<Self> {
        let text = layout.find(['{', '<']).map_or(layout, |start| &layout[start..]);
        match text.strip_prefix("<frame of ") {
            Some(inner) => Some(inner.strip_suffix('>')?.parse::<Self>().ok()?.framed(align)),
            None => text.parse().ok(),
        }
    }

    /// The layout of frames of this message. `align` is that of the frame's type.
    #[must_use]
    pub fn framed(self, align: usize) -> Self {
        Self { form: Form::Frame(Box::new(self)), size: 0, align: align.clamp(8, 64).next_power_of_two() }
    }

    /// For a layout of a fixed size: its size, and each number or text in it, with its name, its offset and NumPy's code for it. Nested
    /// fields are named as `bid.price` and `sizes[0]`, and a bare number `value`. Nothing, if there are over 65,536.
    pub fn columns(&self) -> Option<(usize, Vec<Column>)> {
        let mut columns = Vec::new();
        let name = if matches!(self.form, Form::Struct(_)) { "" } else { "value" };
        self.flatten(name, 0, &mut columns).map(|()| (self.size, columns))
    }

    fn flatten(&self, name: &str, offset: usize, columns: &mut Vec<Column>) -> Option<()> {
        let code = match &self.form {
            // NumPy has no type for these, so they stay bytes.
            Form::Number(class) if *class == 'b' || self.size == 16 => format!("|V{}", self.size),
            Form::Number('?') => "|b1".into(),
            Form::Number('c') => "|S1".into(),
            Form::Number(class) => format!("<{class}{}", self.size),
            Form::List(element, Some(len)) if matches!(element.form, Form::Number('c')) => format!("|S{len}"),
            Form::List(element, Some(len)) => {
                return (0..*len).try_for_each(|index| {
                    element.flatten(&format!("{name}[{index}]"), offset + index * element.size, columns)
                });
            }
            Form::Struct(fields) => {
                let dot = if name.is_empty() { "" } else { "." };
                return fields.iter().try_for_each(|(own, start, field)| {
                    field.flatten(
                        &format!("{name}{dot}{}", own.trim_start_matches("r#")),
                        offset + start,
                        columns,
                    )
                });
            }
            Form::List(_, None) | Form::Frame(_) => return None,
        };
        columns.push((name.into(), offset, code));
        (columns.len() <= 1 << 16).then_some(())
    }

    fn is_open(&self) -> bool {
        match &self.form {
            Form::Number(_) => false,
            Form::List(_, len) => len.is_none(),
            Form::Struct(fields) => fields.last().is_some_and(|(_, _, last)| last.is_open()),
            Form::Frame(_) => true,
        }
    }

    /// The payload as one value or, if it is several times as long, as a list. Nothing, if it is neither. It can be
    /// shown, or serialized.
    pub fn decode(&self, payload: &[u8]) -> Option<impl fmt::Display + Serialize + use<>> {
        self.any(payload)
    }

    fn any(&self, payload: &[u8]) -> Option<Value> {
        if self.is_open() || payload.len() == self.size { self.one(payload) } else { self.many(payload) }
    }

    fn many(&self, bytes: &[u8]) -> Option<Value> {
        bytes.chunks(self.size).map(|one| self.one(one)).collect::<Option<_>>().map(Value::List)
    }

    fn one(&self, bytes: &[u8]) -> Option<Value> {
        let bytes = bytes.get(..if self.is_open() { bytes.len() } else { self.size })?;
        match &self.form {
            Form::Number(class) => {
                let bits = bytes.iter().rfold(0_u128, |bits, &byte| bits << 8 | u128::from(byte));
                let unused = 128 - 8 * self.size;
                Some(match (class, self.size) {
                    ('b', _) => Value::Single(bf16::from_bits(bits as u16).to_f32()),
                    ('f', 2) => Value::Single(f16::from_bits(bits as u16).to_f32()),
                    ('f', 4) => Value::Single(f32::from_bits(bits as u32)),
                    ('f', _) => Value::Double(f64::from_bits(bits as u64)),
                    ('i', _) => Value::Signed((bits << unused) as i128 >> unused),
                    ('?', _) if bits <= 1 => Value::Bool(bits == 1),
                    _ => Value::Unsigned(bits),
                })
            }
            Form::List(element, _) if matches!(element.form, Form::Number('c')) => {
                Some(Value::Text(layout::text(bytes)))
            }
            Form::List(element, _) => element.many(bytes),
            Form::Struct(fields) => {
                let field = |(name, offset, field): &(String, usize, Self)| {
                    Some((name.clone(), field.one(bytes.get(*offset..)?)?))
                };
                fields.iter().map(field).collect::<Option<_>>().map(Value::Struct)
            }
            Form::Frame(message) => {
                let frame = Frame::<[u8]>::ref_from_bytes(bytes).ok()?;
                let entry = |entry: Result<(&[u8], u32)>| {
                    entry.ok().and_then(|(bytes, counter)| Some((message.any(bytes)?, counter)))
                };
                let entries = frame.entries_aligned(self.align).map(entry).collect::<Option<_>>()?;
                Some(Value::Frame { originator: frame.originator(), sequence: frame.sequence(), entries })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_aligned_as_in_c() {
        let cases: [(&str, &[u8], Option<&str>); 10] = [
            ("a:f16,b:bf16", &[0, 62, 192, 63], Some("{a: 1.5, b: 1.5}")),
            (
                "a:bool,b:bool,c:[char;4]",
                &[1, 2, b'x', 27, 0, b'y'],
                Some("{a: true, b: 2, c: \"x\\u{1b}\"}"),
            ),
            ("i16", &[254, 255], Some("-2")),
            ("u16", &[1, 0, 2, 0], Some("[1, 2]")),
            ("u16", &[1, 0, 2], None),
            ("f32", &[0, 0, 192, 63], Some("1.5")),
            (" a : u8 , b : u16 ", &[1, 9, 2, 0], Some("{a: 1, b: 2}")),
            ("a:{x:u16,y:u8},b:i8", &[1, 0, 2, 9, 255, 9], Some("{a: {x: 1, y: 2}, b: -1}")),
            ("{n:u8,rest:[[u8;2]]}", &[1, 2, 3], Some("{n: 1, rest: [[2, 3]]}")),
            ("n:u16,rest:[u8]", &[1], None),
        ];
        for (layout, payload, shown) in cases {
            let value = layout.parse::<Fields>().unwrap().decode(payload);
            assert_eq!(value.map(|value| value.to_string()).as_deref(), shown, "{layout}");
        }
    }

    #[test]
    fn bad_layouts_are_refused() {
        let (deep, huge) = ("[".repeat(100_000), "[[u64;1000000];99999999999999999]");
        for layout in ["", "é", "f8", "{}", ":u8", "a:u8,", "[u8;0]", "[[u8]]", "a:[u8],b:u8", &deep, huge] {
            assert!(layout.parse::<Fields>().is_err(), "{layout}");
        }
    }
}
