//! What a diagnosis consists of.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::Peer;

/// How long rings are watched for progress.
pub(super) const WATCH: Duration = Duration::from_millis(500);

/// Something that is wrong.
///
/// ```
/// let findings = ringshard::inspect::Folder::new(None)?.diagnose(Some("doc-absent".as_ref()))?;
/// assert!(findings.iter().any(|finding| finding.code == "missing"));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A name for this kind of fault, such as `receiver-stopped`.
    pub code: &'static str,
    /// The names of the segments concerned.
    pub segments: Vec<String>,
    /// The cause, in a sentence.
    pub cause: String,
    /// What to do.
    pub remedy: String,
}

impl Finding {
    pub(super) fn new(
        code: &'static str,
        segment: Option<&str>,
        cause: String,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            code,
            segments: segment.into_iter().map(str::to_owned).collect(),
            cause,
            remedy: remedy.into(),
        }
    }
}

/// The remedy for a peer that is stopped.
pub(super) fn resume(peer: &Peer) -> String {
    format!("continue it with `kill -CONT {}`, or end it", peer.pid)
}

pub(super) fn ownership(path: &Path) -> String {
    let describe = |found: std::fs::Metadata| {
        format!("which has owner {}, group {} and mode {:o}", found.uid(), found.gid(), found.mode() & 0o7777)
    };
    path.metadata().map(describe).unwrap_or_default()
}
