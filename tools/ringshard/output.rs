//! Printing.

use std::fmt::Write as _;
use std::io::{self, Write};

use super::sys;

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_dangerous(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Users' bytes as text that cannot move a terminal's cursor or break a line.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_dangerous(character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

pub fn json(document: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_json(serde_json::to_string_pretty(document)?))
}

/// With no line break in it or after it.
pub fn json_line(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    out.write_all(escape_json(serde_json::to_string(value)?).as_bytes())
}

/// JSON itself escapes only the controls below the space.
fn escape_json(text: String) -> String {
    let is_raw = |character: char| character > ' ' && is_dangerous(character);
    if !text.contains(is_raw) {
        return text;
    }
    text.chars().map(|one| if is_raw(one) { format!("\\u{:04x}", one as u32) } else { one.into() }).collect()
}

/// Whether the reader of standard output has gone.
pub fn is_closed() -> bool {
    sys::is_hung_up(io::stdout())
}
