//! Joining a group, with no launcher and no daemon.
//!
//! A slot is used once. A process that finds its place used up by a group that is breaking up waits until the
//! last old member has gone, and the name with it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::Group;
use super::handle::Senders;
use super::layout::{Geometry, MAX_CAPACITY, MAX_ID_BYTES, MAX_RANKS, Operation, StepHeader, control};
use super::membership::Membership;
use crate::channel::is_worth_keeping;
use crate::kernel::Kernels;
use crate::segment::layout::Status;
use crate::segment::{Kind, Peer, Place, Role, Segment, SlotToken, Spec};
use crate::sys::process::network_namespace;
use crate::wait::{Deadline, retry};
use crate::{Error, Result, Wait};

const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
/// The default capacity is the largest, up to 1 MiB, with which all step buffers fit in this.
const STEP_BUFFERS_BYTES: usize = 16 << 20;
/// In a larger group a rank maps each page when it first needs it. All mapping all would cost the square of the size.
const MAX_PREFAULTING_RANKS: usize = 32;

/// Joins a [`Group`].
///
/// ```
/// use ringshard::group::Group;
///
/// let group = Group::named("doc-group-builder").rank(0).id("trainer").join(1)?;
/// assert_eq!((group.rank(), group.size(), group.id()), (0, 1, "trainer"));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder {
    name: String,
    folder: Option<PathBuf>,
    rank: Option<usize>,
    id: Option<String>,
    capacity: Option<usize>,
    timeout: Option<Duration>,
    wait: Wait,
    group_access: bool,
}

impl Group {
    /// The group of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> GroupBuilder {
        GroupBuilder {
            name: name.into(),
            folder: None,
            rank: None,
            id: None,
            capacity: None,
            timeout: None,
            wait: Wait::default(),
            group_access: false,
        }
    }

    /// Joins the group `$RINGSHARD_GROUP` as rank `$RANK` of `$WORLD_SIZE`. Under `torchrun`, the job gives the name.
    pub fn from_env() -> Result<Self> {
        let (builder, size) = GroupBuilder::from_env()?;
        builder.join(size)
    }
}

/// A name that the ranks of one attempt of one `torchrun` job share. Two jobs may have the same run id, but not also
/// the same port in the same network namespace.
fn torchrun_name() -> Option<String> {
    let [run, attempt, port] = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"]
        .map(|name| std::env::var(name).ok());
    let run: String = run?.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
    Some(format!("torchrun.{run}.{:x}.{}.{}", network_namespace(), port?, attempt?))
}

impl GroupBuilder {
    /// The builder and the size that [`Group::from_env`] uses, for those who want to add options.
    pub fn from_env() -> Result<(Self, usize)> {
        let text = |name: &str| {
            let remedy = "use `ringshard run` or `torchrun`, or give each process RINGSHARD_GROUP, RANK and WORLD_SIZE";
            std::env::var(name)
                .map_err(|cause| Error::Invalid(format!("cannot read {name}: {cause}\n  {remedy}")))
        };
        let number = |name: &str| {
            let text = text(name)?;
            text.trim()
                .parse::<usize>()
                .map_err(|_| Error::Invalid(format!("{name} must be a whole number, not {text:?}")))
        };
        let name = text("RINGSHARD_GROUP").or_else(|error| torchrun_name().ok_or(error))?;
        let (rank, size) = (number("RANK")?, number("WORLD_SIZE")?);
        match number("LOCAL_WORLD_SIZE") {
            Ok(here) if here != size => Err(Error::Invalid(format!(
                "a group lives on one host, but only {here} of these {size} ranks do (LOCAL_WORLD_SIZE, WORLD_SIZE)\n  \
                 join this host's ranks by name instead"
            ))),
            _ => Ok((Group::named(name).rank(rank), size)),
        }
    }

    /// The folder that holds the group. The default is `$RINGSHARD_DIR`, or else the user's own folder in
    /// `/dev/shm`.
    pub fn dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// The rank to take. By default it is the lowest that is free.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// This member's id: up to 248 bytes, and no other member's. By default it is the rank, padded with zeros so
    /// that ids sort as ranks do.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// The most bytes that a scatter delivers in place, rounded up to a power of two from 4 KiB to 1 GiB. Each rank
    /// takes twice this. The default is the existing group's, or 1 MiB for up to 8 ranks and less for more.
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: Some(bytes), ..self }
    }

    /// Bounds each wait for other ranks. By default joining waits two minutes, and all else without end.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How this member waits.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// If this member creates the segment, lets the file's group use it too. Put it in a folder that has that
    /// group and the set-group-ID bit.
    pub fn group_access(self, yes: bool) -> Self {
        Self { group_access: yes, ..self }
    }

    /// Joins a group of 1 to 256 ranks, and returns when all have.
    pub fn join(&self, size: usize) -> Result<Group> {
        let (asked, kernels) = (self.geometry(size)?, Kernels::new()?);
        let (place, timeout) =
            (Place::new(self.folder.as_deref(), &self.name)?, self.timeout.unwrap_or(JOIN_TIMEOUT));
        let members = retry(Deadline::After(timeout), || self.take_slot(&place, asked))?.ok_or_else(|| {
            let message = format!(
                "timed out after {timeout:?} waiting for the last members of an earlier group to leave {place}\n  \
                 end them, or use another name"
            );
            Error::TimedOut { message, peer: None }
        })?;
        let mut group = Group::new(members, self.wait, kernels);
        group.zero_copy_buffers.group_access = self.group_access;
        group.set_timeout(Some(timeout));
        group.begin(StepHeader { operation: Operation::Join as u8, ..StepHeader::default() })?;
        group.open(&[], Senders::All, |_, _| {})?;
        group.members.show(control::LEFT_AT, group.steps.step());
        group.set_timeout(self.timeout);

        let ids: Vec<_> = (0..size).map(|rank| group.members.read_id(rank)).collect();
        let mut ranks = HashMap::with_capacity(size);
        for (rank, id) in ids.iter().enumerate() {
            if let Some(first) = ranks.insert(id, rank) {
                return Err(Error::Invalid(format!(
                    "ranks {first} and {rank} of {place} both have the id {id:?}"
                )));
            }
        }
        group.members.ids = ids;
        Ok(group)
    }

    fn geometry(&self, size: usize) -> Result<Geometry> {
        let fault = if !(1..=MAX_RANKS).contains(&size) {
            format!("a group has 1 to {MAX_RANKS} ranks, not {size}")
        } else if let Some(rank) = self.rank.filter(|rank| *rank >= size) {
            format!("there is no rank {rank} among {size}")
        } else if let Some(id) = self.id.as_ref().filter(|id| id.len() > MAX_ID_BYTES) {
            format!("an id has up to {MAX_ID_BYTES} bytes, not {}", id.len())
        } else if let Some(bytes) = self.capacity.filter(|bytes| *bytes > MAX_CAPACITY) {
            format!("a group's capacity runs up to 1 GiB, and cannot be {bytes} bytes")
        } else {
            let capacity =
                self.capacity.unwrap_or((STEP_BUFFERS_BYTES / 2 / size.next_power_of_two()).min(1 << 20));
            return Ok(Geometry {
                size,
                capacity: capacity.next_power_of_two().max(Geometry::least_capacity(size)),
                has_mail: true,
            });
        };
        Err(Error::Invalid(fault))
    }

    /// Takes a slot. Returns nothing if it is worth trying again.
    fn take_slot(&self, place: &Place, asked: Geometry) -> Result<Option<Membership>> {
        let spec = Spec {
            version: Spec::NEWEST,
            slots: asked.size,
            parameters: asked.parameters(),
            bytes: asked.bytes(),
            // Ranks that start together all make a file, and one wins. So the buffers wait until it is known which.
            allocated: vec![(asked.event(), asked.step_buffers().0 - asked.event())],
            flags: 0,
            group_access: self.group_access,
        };
        let segment = Arc::new(Segment::open(place.clone(), Kind::Group, Some(&spec), is_worth_keeping)?);
        let found = Geometry::of(segment.header()).ok_or_else(|| segment.misfit())?;
        let status = |slot| segment.state(slot).status();
        let fits = found.size == asked.size && (self.capacity.is_none() || found.capacity == asked.capacity);
        // A member that closes before all have joined has stopped waiting, and the others soon will.
        let is_open = fits && (0..found.size).all(|slot| status(slot) != Status::Closed);
        let wanted = self.rank.map_or(0..found.size, |rank| rank..rank + 1);

        let mut free = wanted.clone().filter(|&slot| is_open && status(slot) == Status::Unused).peekable();
        if free.peek().is_none() {
            segment.probe(&(0..found.size))?;
            let show = |one: Geometry| {
                format!("{} ranks and a capacity of {}", one.size, ByteSize(one.capacity as u64))
            };
            return match wanted.len() {
                _ if (0..found.size)
                    .any(|slot| !matches!(status(slot), Status::Unused | Status::Attached)) =>
                {
                    Ok(None)
                }
                _ if !fits => Err(place.mismatch(format_args!(
                    "has {}, and was opened with {}",
                    show(found),
                    show(asked)
                ))),
                1 => {
                    let (rank, pid) = (wanted.start, segment.describe(wanted.start).pid);
                    Err(Error::busy(format!(
                        "{place} already has a rank {rank} (pid {pid})\n  use another rank or name"
                    )))
                }
                size => Err(Error::busy(format!("{place} already has its {size} ranks\n  use another name"))),
            };
        }
        // Whoever has a slot has done this.
        if (0..found.size).all(|slot| status(slot) == Status::Unused) {
            segment.allocate(0, found.lane(0))?;
        }
        if found.size <= MAX_PREFAULTING_RANKS {
            segment.region().part(0, found.lane(0)).prefault();
        }
        for slot in free {
            let id =
                self.id.clone().unwrap_or_else(|| format!("{slot:00$}", (found.size - 1).to_string().len()));
            let write_id = |_: &SlotToken| match status(slot) {
                Status::Unused => {
                    Membership::write_id(&segment, &found, slot, &id);
                    Ok(())
                }
                _ => Err(Error::busy(String::new())),
            };
            match Peer::join(&segment, Role::Rank, slot..slot + 1, write_id) {
                // Another process was quicker.
                Err(Error::Busy { .. }) => {}
                joined => return Ok(Some(Membership::new(segment.clone(), found, joined?.0))),
            }
        }
        Ok(None)
    }
}
