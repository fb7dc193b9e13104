//! The host's total: what is detected, as the user has amended it.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::Resources;
use super::entry::Value;
use super::key::Key;
use crate::sys::{limits, process};
use crate::{Error, Result};

const FILE: &str = ".resources";
const FIRST_WORDS: &str = "# ringshard resources ";
const VERSION: &str = "1";
/// Cores have ids below this.
pub(super) const MAX_CORES: u64 = 1024;

pub(super) fn core_ranges(cores: impl IntoIterator<Item = usize>) -> Value {
    Value::Ranges(cores.into_iter().map(|core| [core as u64; 2]).collect())
}

pub(super) fn cores_in(value: Option<&Value>) -> Vec<usize> {
    let spans = if let Some(Value::Ranges(spans)) = value { &spans[..] } else { &[] };
    spans.iter().flat_map(|span| span[0]..=span[1].min(MAX_CORES - 1)).map(|core| core as usize).collect()
}

fn amendments(folder: &Path) -> Result<Resources> {
    let path = folder.join(FILE);
    let text = match fs::read_to_string(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Resources::new()),
        text => text.map_err(|cause| Error::io(format!("read {path:?}"), cause))?,
    };
    let fault = |what: String| {
        Error::corrupt(format!("{path:?} {what}\n  write it again with `ringshard resources set`"))
    };
    let (version, rest) = text
        .strip_prefix(FIRST_WORDS)
        .and_then(|text| text.split_once('\n'))
        .ok_or_else(|| fault(format!("does not start with {FIRST_WORDS:?} and a version")))?;
    if version != VERSION {
        return Err(Error::unsupported(format_args!("{path:?}"), version, VERSION));
    }
    rest.parse().map_err(|error| fault(format!("is damaged: {error}")))
}

#[cfg(feature = "files")]
pub(super) fn amend(folder: &Path, amendments: &Resources) -> Result<()> {
    use std::io::Write;

    amended(folder, amendments)?;
    let path = folder.join(FILE);
    if !amendments.is_empty() {
        return crate::files::Destination::new(path)?
            .write(|mut file| writeln!(file, "{FIRST_WORDS}{VERSION}\n{amendments}"));
    }
    match fs::remove_file(&path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(Error::io(format!("remove {path:?}"), cause))
        }
        _ => Ok(()),
    }
}

pub(super) fn total(folder: &Path) -> Result<Resources> {
    amended(folder, &amendments(folder)?)
}

fn amended(folder: &Path, amendments: &Resources) -> Result<Resources> {
    for entry in amendments.iter() {
        match (entry.name(), &entry.value) {
            ("cores", Value::Ranges(spans)) if spans.iter().all(|span| span[1] < MAX_CORES) => {}
            ("cores", _) => {
                return Err(Error::Invalid(format!(
                    "cores are ranges of ids below {MAX_CORES}, such as cores:[0-3], not {entry}"
                )));
            }
            ("cpus", Value::Ranges(_) | Value::Set(_)) => {
                return Err(Error::Invalid(format!("cpus is a number, not {entry}")));
            }
            _ => {}
        }
    }
    let failed = |cause| Error::io("measure this host", cause);
    let space = fs::File::open(folder).and_then(|folder| crate::sys::file::space(&folder)).map_err(failed)?;
    let megabytes = |name, bytes: u64| Resources::of(Key::plain(name), Value::Scalar((bytes >> 20) * 1000));
    let memory = limits::total_memory();
    let shared = space.total_bytes.unwrap_or(memory);
    let detected = megabytes("mem", memory)
        + megabytes("shm", shared.min(memory))
        + Resources::of(Key::plain("cores"), core_ranges(process::allowed_cores().map_err(failed)?));

    // What is given without a role replaces what was detected. What is reserved is otherwise taken out of it.
    let is_given = |name: &str| amendments.get(&Key::plain(name)).is_some();
    let mut total = detected.filter(|entry| !is_given(entry.name()));
    amendments.iter().for_each(|entry| total -= Resources::of(Key::plain(entry.name()), entry.value.clone()));
    let mut total = total.checked_add(amendments)?;
    for entry in amendments
        .iter()
        .filter(|entry| entry.key.terms().role.is_some() && !matches!(entry.value, Value::Scalar(_)))
    {
        total -= Resources::of(Key::plain(entry.name()), entry.value.clone());
    }
    for entry in amendments.named("cpus").iter().filter(|entry| entry.key.terms().role.is_some()) {
        if let (Value::Scalar(cpus), None) = (&entry.value, amendments.get(&entry.key.renamed("cores"))) {
            let cores = core_ranges(
                cores_in(total.get(&Key::plain("cores")))
                    .into_iter()
                    .rev()
                    .take(cpus.div_ceil(1000) as usize),
            );
            total = total - Resources::of(Key::plain("cores"), cores.clone())
                + Resources::of(entry.key.renamed("cores"), cores);
        }
    }
    // Each role has as many cpus as cores, as far as the cgroup's quota goes.
    let mut quota = limits::cpu_quota().saturating_sub((amendments.scalar("cpus") * 1000.0) as u64);
    for entry in total
        .named("cores")
        .entries
        .iter()
        .rev()
        .filter(|entry| amendments.get(&entry.key.renamed("cpus")).is_none())
    {
        let cpus = quota.min(1000 * cores_in(Some(&entry.value)).len() as u64);
        quota -= cpus;
        total += Resources::of(entry.key.renamed("cpus"), Value::Scalar(cpus));
    }
    Ok(total)
}
