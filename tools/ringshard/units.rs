//! Parsers for the options that take units.

use std::time::Duration;

use bytesize::ByteSize;

/// A number of bytes, such as `4096`, `64KiB` or `4MB`.
pub fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or("expected a size such as 4096, 64KiB or 4MiB")
}

/// A duration, such as `500ms`, `1.5s` or `2m`.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).or(Err("expected a duration with its unit, such as 500ms or 2s"))
}

/// The length of a benchmark's pass.
pub fn pass_duration(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|time| (1..=86_400_000).contains(&time.as_millis()))
        .ok_or("expected 1ms to 24h")
}
