//! Errors that change the command's exit code, or how it prints a message.

/// A mistake on the command line that the parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// An error's context that is printed after it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Remedy(pub &'static str);

/// Adds a remedy to the error of a name that is not there.
pub fn missing(error: ringshard::Error, remedy: &str) -> anyhow::Error {
    match &error {
        ringshard::Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound => {
            anyhow::anyhow!("{error}\n  {remedy}")
        }
        _ => error.into(),
    }
}
