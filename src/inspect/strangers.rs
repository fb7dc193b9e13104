//! Finds peers that were meant to meet and never did: one has mistyped the name, or each looks in its own user's folder.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::finding::ownership;
use super::snapshot::{RECEIVING, SENDING};
use super::{Finding, Inspector, Snapshot};

/// Of the longer name, the share that needs no edit.
const SIMILAR: f64 = 0.6;
const SHARE: &str = "run all peers as one user, or give them one RINGSHARD_DIR and `group_access`";
/// The findings that say that nobody is at the other end.
const LONELY: [&str; 3] = ["sender-absent", "receiver-absent", "server-absent"];

fn is_default(folder: &Path) -> bool {
    let user = folder.file_name().and_then(OsStr::to_str).and_then(|name| name.strip_prefix("ringshard-"));
    user.is_some_and(|user| user.parse::<u32>().is_ok())
}

/// The default folders other than `here`.
fn other_folders(here: &Path) -> Vec<PathBuf> {
    let parents =
        [Path::new("/dev/shm")].into_iter().chain(here.parent().filter(|parent| *parent != "/dev/shm"));
    let folders = parents.flat_map(Path::read_dir).flatten().flatten().map(|entry| entry.path());
    folders.filter(|folder| is_default(folder) && folder != here).collect()
}

fn unseen(folders: &[PathBuf]) -> Option<String> {
    let closed = Vec::from_iter(folders.iter().filter(|folder| folder.read_dir().is_err()));
    (!closed.is_empty())
        .then(|| format!("may be in another user's folder, which this one cannot see into: {closed:?}"))
}

/// The finding for a name that is not there.
pub(super) fn missing(path: &Path, name: &str) -> Finding {
    let here = path.parent().unwrap_or(path);
    let (others, absent) = (other_folders(here), format!("there is no {name:?} in {here:?}"));
    let (code, cause, remedy) = match (others.iter().find(|other| other.join(name).exists()), unseen(&others))
    {
        (Some(other), _) => {
            ("other-folder", format!("{absent}, but there is one in {other:?}, {}", ownership(other)), SHARE)
        }
        (None, Some(unseen)) => ("missing", format!("{absent}; it {unseen}"), SHARE),
        (None, None) => {
            ("missing", absent, "start one of its peers, and check that RINGSHARD_DIR is the same for all")
        }
    };
    Finding::new(code, Some(name), cause, remedy)
}

/// If a channel has only ever had one end: whether that is the sending one.
fn lone_end(segment: &Snapshot) -> Option<bool> {
    let is_sending = segment.has_had(SENDING);
    (is_sending != segment.has_had(RECEIVING) && segment.spool.is_none()).then_some(is_sending)
}

fn would_meet(one: &Snapshot, other: &Snapshot) -> bool {
    one.kind == other.kind
        && (one.is_open || other.is_open)
        && lone_end(one).is_some_and(|is_sending| lone_end(other) == Some(!is_sending))
}

/// Adds the cause to `findings` about these segments of the folder `here`, where it is one of the two.
pub(super) fn explain(here: &Path, segments: &[&Snapshot], findings: &mut Vec<Finding>) {
    for finding in findings.iter_mut().filter(|finding| LONELY.contains(&finding.code)) {
        let Some(lonely) = segments.iter().find(|segment| finding.segments == [segment.name.as_str()]) else {
            continue;
        };
        let likeness = |other: &Snapshot| {
            strsim::normalized_damerau_levenshtein(&lonely.name.to_lowercase(), &other.name.to_lowercase())
        };
        let twins = segments.iter().filter(|other| would_meet(lonely, other) && likeness(other) >= SIMILAR);
        if let Some(twin) = twins.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            finding.code = "similar-name";
            finding.cause += &format!("; {:?} has only ever had the other end", twin.name);
            finding.remedy = "if one of the two names is mistyped, correct it".into();
            finding.segments.push(twin.name.clone());
        }
    }
    // Whoever has chosen a folder is not in one by accident.
    if is_default(here) {
        across_users(here, segments, findings);
    }
}

fn across_users(here: &Path, segments: &[&Snapshot], findings: &mut Vec<Finding>) {
    let folders = other_folders(here);
    let paths =
        folders.iter().flat_map(|folder| folder.read_dir()).flatten().flatten().map(|entry| entry.path());
    let theirs = Vec::from_iter(paths.filter_map(|path| Inspector::open(path).ok()?.snapshot().ok()));
    let mut by_name = BTreeMap::<&str, Vec<&Snapshot>>::new();
    for segment in segments.iter().copied().chain(&theirs).filter(|segment| lone_end(segment).is_some()) {
        by_name.entry(&segment.name).or_default().push(segment);
    }
    for (name, alike) in by_name {
        let (first, is_here) = (alike[0], alike[0].path.parent() == Some(here));
        let known = findings
            .iter()
            .position(|found| is_here && LONELY.contains(&found.code) && found.segments == [name]);
        if let Some(twin) = alike.iter().find(|other| would_meet(first, other)) {
            known.map(|index| findings.remove(index));
            let cause = format!(
                "the two ends of {name:?} are in different folders: {:?} and {:?}",
                first.path, twin.path
            );
            findings.push(Finding::new("other-folder", Some(name), cause, SHARE));
        } else if let Some(unseen) = unseen(&folders).filter(|_| is_here) {
            let cause = match known {
                Some(index) => findings.remove(index).cause,
                None if first.is_open && first.backlog_bytes() > 0 => {
                    format!("nobody has ever come to read {name:?}")
                }
                None => continue,
            };
            let remedy = format!("start the other end, or {SHARE}");
            findings.push(Finding::new(
                "other-folder",
                Some(name),
                format!("{cause}; the other end {unseen}"),
                remedy,
            ));
        }
    }
}
