//! Showing a message's bytes: by its fields, as text, or in hex.

use ringshard::inspect::Fields;
use serde::Serialize;

use crate::command::output::printable;

/// Without `--full`, how much of a payload is shown.
const SHOWN_BYTES: usize = 256;
/// A decoded value takes many times the memory of its bytes.
const DECODED_BYTES: usize = 1 << 20;

#[derive(clap::Args, Default)]
pub struct Decoding {
    /// Decode payloads, or a frame's entries, as these fields: numbers, bool, [char;N], [T;N], {...} and a last [T]
    #[arg(long, value_name = "FIELDS")]
    layout: Option<Fields>,
    /// Show every payload in hex
    #[arg(long, conflicts_with = "layout")]
    hex: bool,
    /// Do not cut long payloads short
    #[arg(long)]
    full: bool,
}

/// A type's name, and how to decode it.
pub type Decoder = (String, Option<Fields>);

/// A payload in JSON. It has one of the three.
#[derive(Serialize)]
struct Content<'a, V> {
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

/// What is said of a message, and then its content, in one JSON object.
#[derive(Serialize)]
pub struct Both<A, B> {
    #[serde(flatten)]
    pub about: A,
    #[serde(flatten)]
    pub content: B,
}

impl Decoding {
    /// By the recorded layouts, with nothing left out.
    pub fn whole() -> Self {
        Self { full: true, ..Self::default() }
    }

    pub fn content<'a>(&self, payload: &'a [u8], fields: Option<&Fields>) -> impl Serialize + use<'a> {
        let fields = self.usable(fields, payload);
        let value = fields.and_then(|fields| fields.decode(payload));
        let text = self.as_text(payload).filter(|_| fields.is_none());
        let hex = (value.is_none() && text.is_none())
            .then(|| payload.iter().map(|byte| format!("{byte:02x}")).collect());
        Content { value, text, hex }
    }

    fn usable<'a>(&self, fields: Option<&'a Fields>, payload: &[u8]) -> Option<&'a Fields> {
        fields.filter(|_| !self.hex && payload.len() <= DECODED_BYTES * if self.full { 4 } else { 1 })
    }

    fn as_text<'a>(&self, payload: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(payload).ok().filter(|text| !self.hex && !text.contains('\0'))
    }

    /// `layout` is empty for a type that nobody has described.
    pub fn decoder(&self, layout: &str, align: usize) -> Decoder {
        let name = layout.split(['{', '<']).next().unwrap_or_default();
        let fields = match self.layout.clone() {
            Some(fields) if layout.contains("<frame of ") => Some(fields.framed(align)),
            None if layout != "u8" => Fields::of_layout(layout, align),
            given => given,
        };
        (name.to_owned(), fields)
    }

    pub fn show(&self, payload: &[u8], fields: Option<&Fields>) -> String {
        let fields = self.usable(fields, payload);
        if let Some(value) = fields.and_then(|fields| fields.decode(payload)) {
            let cut = |line: &str| match line.floor_char_boundary(if self.full {
                line.len()
            } else {
                4 * SHOWN_BYTES
            }) {
                end if end < line.len() => format!("{} ...", &line[..end]),
                _ => line.to_owned(),
            };
            return value.to_string().lines().map(cut).collect::<Vec<_>>().join("\n");
        }
        let end = if self.full { payload.len() } else { payload.len().min(SHOWN_BYTES) };
        let text = self.as_text(payload).filter(|_| fields.is_none());
        let shown = match text {
            Some(text) => format!("\"{}\"", printable(&payload[..text.floor_char_boundary(end)])),
            None => payload[..end].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" "),
        };
        format!(
            "{shown}{}{}",
            if end < payload.len() { " ..." } else { "" },
            if fields.is_some() { " (does not fit the layout)" } else { "" }
        )
    }
}
