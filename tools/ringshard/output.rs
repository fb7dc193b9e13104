//! Printing.

use std::fmt::Write as _;
use std::io::{self, Write};

use super::sys;

/// Users' bytes as text that cannot move a terminal's cursor or break a line.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || reorders {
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
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(document)?)
}

/// Whether the reader of standard output has gone.
pub fn is_closed() -> bool {
    sys::is_hung_up(io::stdout())
}
