//! Resources as text. All that is printed can be parsed.
//!
//! ```text
//!  name(role, principal, {key: value})[id:path]<SHARED>:value<copies>; ...
//! ```

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::Resources;
use super::entry::{MOST, Resource, UNRESERVED, Value};
use super::key::{Key, Terms, Volume};
use crate::{Error, Result};

const MAX_TEXT_BYTES: usize = 64 << 20;
const SHARED: &str = "<SHARED>";

/// A place in the text, and what is wrong there.
type Fault = (usize, String);

/// The thousandths and the length of a scalar that ends its entry, and needs neither rounding nor a check of its range.
fn short_scalar(text: &[u8]) -> Option<(u64, usize)> {
    let (mut number, mut point, mut bytes) = (0, None, 0);
    for &byte in text.iter().take_while(|byte| **byte != b';') {
        match byte {
            b'0'..=b'9' if bytes < 15 => number = 10 * number + u64::from(byte - b'0'),
            b'.' if point.is_none() && bytes > 0 => point = Some(bytes + 1),
            _ => return None,
        }
        bytes += 1;
    }
    let scale = [1000, 100, 10, 1].get(bytes - point.unwrap_or(bytes)).filter(|_| bytes > 0)?;
    Some((number * scale, bytes))
}

struct Parser<'a> {
    text: &'a str,
    /// Never at white space.
    at: usize,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn skip(&mut self, bytes: usize) {
        self.at += bytes;
        if !self.rest().first().is_some_and(u8::is_ascii_graphic) {
            self.at = self.text.len() - self.text[self.at..].trim_start().len();
        }
    }

    #[inline(always)]
    fn eat(&mut self, token: &str) -> bool {
        self.rest().starts_with(token.as_bytes()).then(|| self.skip(token.len())).is_some()
    }

    #[inline(always)]
    fn expect(&mut self, token: &str, what: &str) -> Result<(), Fault> {
        if self.eat(token) { Ok(()) } else { Err((self.at, format!("expected {what}"))) }
    }

    /// Up to white space or punctuation, of which `allowed` does not count.
    fn word(&mut self, what: &str, allowed: char) -> Result<&'a str, Fault> {
        let ends = |c: char| {
            c != allowed && matches!(c, '(' | ')' | '[' | ']' | '{' | '}' | '<' | '>' | ',' | ';' | ':')
                || c.is_whitespace()
                || c.is_control()
        };
        // Nearly every word is of these alone, which need no decoding.
        let plain = self.rest().iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let end =
            self.text[self.at + plain..].find(ends).map_or(self.text.len(), |more| self.at + plain + more);
        let word = Some(&self.text[self.at..end]).filter(|word| !word.is_empty());
        let word = word.ok_or_else(|| (self.at, format!("expected {what}")))?;
        self.skip(word.len());
        Ok(word)
    }

    /// Items between commas, up to `close`.
    fn list(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut is_first = true;
        while !self.eat(close) {
            if !std::mem::take(&mut is_first) && !self.eat(",") {
                return Err((self.at, format!("expected ',' or '{close}'")));
            }
            item(self)?;
        }
        Ok(())
    }

    fn integer(&mut self) -> Result<u64, Fault> {
        let digits = self.text[self.at..].split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        let number = digits
            .parse()
            .map_err(|_| (self.at, format!("expected a whole number from 0 to {}", u64::MAX)))?;
        self.skip(digits.len());
        Ok(number)
    }

    fn scalar(&mut self) -> Result<u64, Fault> {
        const WHAT: &str = "a number with no unit, ranges in [] or a set in {}";
        let (at, word) = (self.at, self.word(WHAT, ' ')?);
        let (whole, fraction) = word.split_once('.').unwrap_or((word, ""));
        let digits = whole.bytes().chain(fraction.bytes().chain([b'0'; 4]).take(4));
        let thousandths = match word.parse::<f64>() {
            Err(_) => return Err((at, format!("expected {WHAT}"))),
            Ok(number) if !(0.0..1e16).contains(&number) => u128::MAX,
            // A float would lose the thousandths of a large number.
            Ok(_) if word.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()) => {
                (digits.fold(0, |sum, digit| 10 * sum + u128::from(digit - b'0')) + 5) / 10
            }
            Ok(number) => (number * 1000.0).round() as u128,
        };
        let is_zero = !word
            .bytes()
            .take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'))
            .any(|byte| matches!(byte, b'1'..=b'9'));
        match u64::try_from(thousandths).ok().filter(|thousandths| *thousandths <= MOST) {
            None => Err((at, format!("a scalar runs from 0 to {}", Thousandths(MOST)))),
            Some(0) if !is_zero => Err((at, "this rounds to zero, as scalars count in thousandths".into())),
            Some(thousandths) => Ok(thousandths),
        }
    }

    fn value(&mut self) -> Result<Value, Fault> {
        if self.eat("[") {
            let mut spans = Vec::new();
            self.list("]", |parser| {
                let (at, start) = (parser.at, parser.integer()?);
                let end = parser
                    .expect("-", "'-': a range of one is written [9-9]")
                    .and_then(|()| parser.integer())?;
                spans.push([start, end]);
                if start <= end { Ok(()) } else { Err((at, "this range ends before it starts".into())) }
            })?;
            Ok(Value::Ranges(spans))
        } else if self.eat("{") {
            let mut items = BTreeSet::new();
            self.list("}", |parser| {
                let at = parser.at;
                if items.insert(parser.word("an item", ':')?.to_owned()) {
                    Ok(())
                } else {
                    Err((at, "this item is repeated".into()))
                }
            })?;
            Ok(Value::Set(items.into()))
        } else {
            self.scalar().map(Value::Scalar)
        }
    }

    fn reservation(&mut self, terms: &mut Terms) -> Result<(), Fault> {
        let (at, role) = (self.at, self.word("a role", ' ')?);
        if role != UNRESERVED
            && role
                .split('/')
                .any(|part| matches!(part, "" | "." | ".." | UNRESERVED) || part.starts_with('-'))
        {
            return Err((at, "no part of a role can be empty, '.', '..' or '*', or start with '-'".into()));
        }
        terms.role = (role != UNRESERVED).then(|| role.into());
        let mut has_more = terms.role.is_some() && self.eat(",");
        if has_more && !self.text[self.at..].starts_with('{') {
            terms.principal = Some(self.word("a principal, or labels in {}", ':')?.into());
            has_more = self.eat(",");
        }
        if has_more {
            self.expect("{", "labels in {}")?;
            self.list("}", |parser| {
                let name = parser.word("a label", ' ')?.to_owned();
                terms.labels.push((
                    name,
                    parser
                        .eat(":")
                        .then(|| parser.word("a label's value", ':').map(str::to_owned))
                        .transpose()?,
                ));
                Ok(())
            })?;
            terms.labels.sort_unstable();
        }
        self.expect(")", "')'; a role has no white space, and '*' has no principal")
    }

    fn entry(&mut self) -> Result<Resource, Fault> {
        let (name, mut terms) = (self.word("a name", ' ')?, Terms::NONE);
        if self.eat("(") {
            self.reservation(&mut terms)?;
        }
        let at = self.at;
        if !self.eat("[") {
            if self.eat(SHARED) {
                return Err((at, "only a volume can be shared".into()));
            }
            self.expect(":", "':' and a value")?;
            return Ok(Resource { key: Key::new(name, terms), value: self.value()? });
        } else if name != "disk" {
            return Err((at, "only \"disk\" can have a volume; a value comes after ':'".into()));
        }
        let id = self.word("a volume's id", ' ')?.into();
        let path = self
            .expect(":", "':' and the volume's path")
            .and_then(|()| self.word("the volume's path", ':'))?
            .into();
        let is_shared = self.expect("]", "']'").map(|()| self.eat(SHARED))?;
        let size = self.expect(":", "':' and a size").and_then(|()| self.scalar())?;
        let (at, mut copies) = (self.at, 1);
        if is_shared && self.eat("<") {
            copies = Some(self.integer()?)
                .filter(|copies| *copies <= MOST)
                .ok_or((at, "these are too many copies".into()))?;
            self.expect(">", "'>'")?;
        }
        terms.volume = Some(Volume { id, path, is_shared, size });
        Ok(Resource { key: Key::new(name, terms), value: Value::Scalar(if size == 0 { 0 } else { copies }) })
    }

    /// The usual entry and its `;`, in one pass: a plain name, and a short scalar.
    #[inline(always)]
    fn short_entry(&mut self) -> Option<Resource> {
        let rest = self.rest();
        let colon = rest.iter().position(|byte| !byte.is_ascii_alphanumeric())?;
        let (thousandths, bytes) = short_scalar(rest[colon..].strip_prefix(b":").filter(|_| colon > 0)?)?;
        let key = Key::plain(&self.text[self.at..][..colon]);
        self.skip(rest.len().min(colon + bytes + 2));
        Some(Resource { key, value: Value::Scalar(thousandths) })
    }

    /// Gives `take` each entry, and its place.
    fn entries(&mut self, mut take: impl FnMut(usize, Resource)) -> Result<(), Fault> {
        self.at = 0;
        self.skip(0);
        if self.eat("{") {
            self.expect("}", "'}' for no resources, or a name first")?;
        }
        while self.at < self.text.len() {
            let at = self.at;
            if let Some(entry) = self.short_entry() {
                take(at, entry);
            } else if !self.eat(";") {
                take(at, self.entry()?);
                if self.at < self.text.len() {
                    self.expect(";", "';' or the end")?;
                }
            }
        }
        Ok(())
    }

    fn all(&mut self) -> Result<Resources, Fault> {
        let mut entries = Vec::with_capacity(self.text.len().min(1 << 16) / 8);
        self.entries(|_, entry| entries.push(entry))?;
        Resources::gather(entries).or_else(|(name, why)| {
            let mut last = 0;
            self.entries(|at, entry| last = if entry.name() == name { at } else { last })?;
            Err((last, why))
        })
    }
}

impl FromStr for Resources {
    type Err = Error;

    /// The error shows the place.
    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::Invalid(format!(
                "resources take up to 64 MiB as text, not {} bytes",
                text.len()
            )));
        }
        Parser { text, at: 0 }.all().map_err(|(at, why)| {
            let (before, after) = (
                &text[text.floor_char_boundary(at.saturating_sub(40))..at],
                &text[at..text.floor_char_boundary(at + 30)],
            );
            let [before, after] = [before, after].map(|part| part.escape_debug().to_string());
            let (column, indent) = (text[..at].chars().count() + 1, before.chars().count());
            Error::Invalid(format!(
                "cannot read the resources at column {column}: {why}\n  {before}{after}\n  {:indent$}^",
                ""
            ))
        })
    }
}

struct Thousandths(u64);

impl Display for Thousandths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.0 / 1000,
            format!(".{:03}", self.0 % 1000).trim_end_matches('0').trim_end_matches('.')
        )
    }
}

fn separated<T>(
    f: &mut fmt::Formatter<'_>,
    separator: &str,
    items: impl IntoIterator<Item = T>,
    show: impl Fn(&mut fmt::Formatter<'_>, T) -> fmt::Result,
) -> fmt::Result {
    items.into_iter().enumerate().try_for_each(|(index, item)| {
        f.write_str(if index == 0 { "" } else { separator }).and_then(|()| show(f, item))
    })
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms();
        f.write_str(self.name())?;
        if let Some(role) = &terms.role {
            write!(f, "({role}")?;
            terms.principal.iter().try_for_each(|principal| write!(f, ", {principal}"))?;
            if !terms.labels.is_empty() {
                f.write_str(", {")?;
                separated(f, ", ", &terms.labels, |f, (key, value)| {
                    f.write_str(key).and(value.iter().try_for_each(|value| write!(f, ": {value}")))
                })?;
                f.write_str("}")?;
            }
            f.write_str(")")?;
        }
        terms.volume.iter().try_for_each(|volume| {
            write!(f, "[{}:{}]{}", volume.id, volume.path, if volume.is_shared { SHARED } else { "" })
        })
    }
}

impl Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match (&self.value, &key.terms().volume) {
            (&Value::Scalar(copies @ 2..), Some(volume)) if volume.is_shared => {
                write!(f, "{key}:{}<{copies}>", Thousandths(volume.size))
            }
            (&Value::Scalar(copies), Some(volume)) => {
                separated(f, ";", 0..copies, |f, _| write!(f, "{key}:{}", Thousandths(volume.size)))
            }
            (Value::Scalar(amount), None) => write!(f, "{key}:{}", Thousandths(*amount)),
            (Value::Ranges(spans), _) => write!(
                f,
                "{key}:[{}]",
                fmt::from_fn(|f| separated(f, ",", spans, |f, [start, end]| write!(f, "{start}-{end}")))
            ),
            (Value::Set(items), _) => write!(
                f,
                "{key}:{{{}}}",
                fmt::from_fn(|f| separated(f, ",", items.iter(), |f, item| f.write_str(item)))
            ),
        }
    }
}

impl Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            f.write_str("{}")
        } else {
            separated(f, ";", &self.entries, |f, entry| entry.fmt(f))
        }
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resources({self})")
    }
}
