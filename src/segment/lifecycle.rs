//! Creating, opening and removing segments, with no race between any two of them.
//!
//! A name is unlinked only under the exclusive presence lock, and whoever gets either presence lock
//! then checks that the name still means the file that was locked. Whoever creates a segment also sweeps the folder
//! of what killed processes have left, so no daemon must.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::folder::is_group_readable;
#[cfg(feature = "binding")]
use super::handle::Spares;
use super::layout::{
    Fault, Header, MAGIC, MEMBERSHIP, PRESENCE_LOCK, Parameters, SLOT_BYTES, SLOTS, VERSION, body_offset,
};
use super::peer_table::PeerTable;
use super::space::{Request, allocate, await_turn};
use super::{Kind, Place, Segment, WorthKeeping, sidecar};
use crate::sys::draft::{self, Draft};
use crate::sys::lock::{Locker, Mode};
use crate::sys::{self, Origin, PerProcess, Region};
use crate::wait::{Deadline, retry};
use crate::{Error, Result};

/// Removal holds the exclusive lock for microseconds, unless that process is stopped.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A process that creates a thousand segments must not look at all of them each time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// What to create if the name is free.
pub(crate) struct Spec {
    pub version: u32,
    pub slots: usize,
    pub parameters: Parameters,
    /// The file's length.
    pub bytes: usize,
    /// The parts of the body, as (offset, bytes), that are allocated before anyone sees the file.
    pub allocated: Vec<(usize, usize)>,
    /// Those of the header.
    pub flags: u32,
    pub group_access: bool,
}

impl Spec {
    pub const NEWEST: u32 = VERSION;
}

pub(crate) type Initialise<'a> = &'a dyn Fn(Segment) -> Result<()>;

impl Segment {
    /// Opens the segment at `place`, or creates it from `spec`. What dead peers left there is
    /// replaced, unless it is durable and `worth_keeping`.
    pub fn open(place: Place, kind: Kind, spec: Option<&Spec>, worth_keeping: WorthKeeping) -> Result<Self> {
        Self::open_with(place, kind, spec, worth_keeping, None)
    }

    /// As [`open`](Self::open). `initialise` fills a new segment before anyone can see it.
    pub fn open_with(
        place: Place,
        kind: Kind,
        spec: Option<&Spec>,
        worth_keeping: WorthKeeping,
        initialise: Option<Initialise<'_>>,
    ) -> Result<Self> {
        place.prepare_folder()?;
        let attempt = || match (sys::file::open(&place.path()), spec) {
            (Ok(file), _) => Self::attach(&place, file, kind, worth_keeping),
            (Err(cause), Some(spec)) if cause.kind() == ErrorKind::NotFound => {
                Self::create(&place, kind, spec, worth_keeping, initialise)
            }
            (Err(cause), _) => Err(place.io("open", cause)),
        };
        // The first attempt does not count against the deadline, since filling a large table may take longer.
        if let Some(segment) = attempt()? {
            return Ok(segment);
        }
        retry(Deadline::After(REMOVAL_TIMEOUT), attempt)?.ok_or_else(|| {
            let remedy = "continue or end the process that is stopped there";
            Error::busy(format!("{place} is being opened or removed, for too long\n  {remedy}"))
        })
    }

    /// A segment in a file that has no name in any folder. An empty one is made from `spec`.
    #[cfg(any(feature = "shard", feature = "binding"))]
    pub fn in_file(
        place: &Place,
        file: File,
        kind: Kind,
        spec: Option<&Spec>,
        initialise: Option<Initialise<'_>>,
    ) -> Result<Self> {
        let failed = |cause| place.io("open", cause);
        if let Some(spec) = spec.filter(|_| file.metadata().is_ok_and(|metadata| metadata.len() == 0)) {
            return Self::build(place, file, kind, spec, |_| true, initialise);
        }
        match read_header(place, &file)? {
            header if header.kind == kind as u32 => Self::map(place, file, header, |_| true).map_err(failed),
            _ => Err(place.mismatch(format_args!("is not a {kind}"))),
        }
    }

    /// Fills an empty file.
    fn build(
        place: &Place,
        file: File,
        kind: Kind,
        spec: &Spec,
        worth_keeping: WorthKeeping,
        initialise: Option<Initialise<'_>>,
    ) -> Result<Self> {
        let failed = |cause| place.io("create", cause);
        let header = Header {
            magic: MAGIC,
            version: spec.version,
            kind: kind as u32,
            bytes: spec.bytes as u64,
            id: RandomState::new().hash_one((std::process::id(), Instant::now())),
            created_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            slots: spec.slots as u32,
            flags: spec.flags,
            parameters: spec.parameters,
        };
        let ranges = [&[(0, body_offset(spec.slots))], &spec.allocated[..]].concat();
        allocate(&Request { file: &file, place, verb: "create" }, &ranges, || sweep(place, worth_keeping))?;
        sys::file::set_len(&file, header.bytes)
            .and_then(|()| file.write_all_at(header.as_bytes(), 0))
            .map_err(failed)?;
        if let Some(initialise) = initialise {
            initialise(
                file.try_clone()
                    .and_then(|file| Self::map(place, file, header, worth_keeping))
                    .map_err(failed)?,
            )?;
        }
        Self::map(place, file, header, worth_keeping).map_err(failed)
    }

    /// Returns nothing if someone else took the name first.
    fn create(
        place: &Place,
        kind: Kind,
        spec: &Spec,
        worth_keeping: WorthKeeping,
        initialise: Option<Initialise<'_>>,
    ) -> Result<Option<Self>> {
        let failed = |cause| place.io("create", cause);
        let group = if spec.group_access {
            0o060
        } else if is_group_readable() {
            0o040
        } else {
            0
        };
        let _turn = await_turn(place, spec.allocated.iter().map(|range| range.1 as u64).sum())?;
        if place.path().symlink_metadata().is_ok() {
            return Ok(None);
        }
        let (draft, file) = Draft::create(place.folder(), 0o600 | group).map_err(failed)?;
        let mut segment = Self::build(place, file, kind, spec, worth_keeping, initialise)?;
        let locker = Locker::new(&segment.file).map_err(failed)?;
        locker.try_lock(PRESENCE_LOCK, Mode::Shared).map_err(failed)?;
        segment.presence = Some(locker.hold().map_err(failed)?);
        // On overlayfs a mapping holds the file underneath, and so not the lock.
        if !sys::lock::is_held(&segment.file, PRESENCE_LOCK).map_err(failed)? {
            let why = "its filesystem, probably overlayfs, cannot keep the locks that show who is alive\n  \
                       set RINGSHARD_DIR to a folder on tmpfs, such as one in /dev/shm";
            return Err(failed(io::Error::new(ErrorKind::Unsupported, why)));
        }
        let is_first = draft.publish(&segment.file, &place.path()).map_err(failed)?;
        if is_first {
            sweep_now_and_then(place, worth_keeping);
        }
        Ok(is_first.then_some(segment))
    }

    /// Returns nothing if the file has lost its name, or is about to.
    fn attach(place: &Place, file: File, kind: Kind, worth_keeping: WorthKeeping) -> Result<Option<Self>> {
        let failed = |cause| place.io("open", cause);
        let header = read_header(place, &file)?;
        let mut segment = Self::map(place, file, header, worth_keeping).map_err(failed)?;
        let locker = Locker::new(&segment.file).map_err(failed)?;
        if segment.remove_if_abandoned(&locker).map_err(failed)? {
            return Ok(None);
        }
        if !locker.try_lock(PRESENCE_LOCK, Mode::Shared).map_err(failed)? || !segment.is_named() {
            return Ok(None);
        }
        if header.kind != kind as u32 {
            let found =
                Kind::from_code(header.kind).map_or(format!("kind {}", header.kind), |kind| kind.to_string());
            return Err(place.mismatch(format_args!("is a {found}, and was opened as a {kind}")));
        }
        segment.presence = Some(locker.hold().map_err(failed)?);
        // A copied file may have holes where the original had zeros.
        segment.allocate(0, body_offset(header.slots()))?;
        Ok(Some(segment))
    }

    fn map(place: &Place, file: File, header: Header, worth_keeping: WorthKeeping) -> io::Result<Self> {
        let file = sys::file::share(file)?;
        let region = Region::shared(&file, header.bytes as usize)?;
        Ok(Self {
            place: place.clone(),
            file,
            peers: PeerTable::new(
                &region.part(MEMBERSHIP, 16),
                region.part(SLOTS, header.slots() * SLOT_BYTES),
            ),
            liveness: Default::default(),
            region,
            grown: Default::default(),
            header,
            origin: Origin::here()?,
            presence: None,
            spares: Default::default(),
            worth_keeping,
            sweep,
        })
    }

    /// The same segment for a child that has inherited this one and a [pin](Self::pin). It needs no name. Its peers take their
    /// locks on the `spares`, while there are any.
    #[cfg(feature = "binding")]
    pub fn inherit(&self, spares: Spares) -> Result<Self> {
        let mapped = self
            .file
            .try_clone()
            .and_then(|file| Self::map(&self.place, file, self.header, self.worth_keeping));
        let mut segment = mapped.map_err(|cause| self.place.io("open", cause))?;
        segment.spares = spares;
        Ok(segment)
    }

    /// A descriptor that keeps the name from being removed, for as long as any process has a copy.
    #[cfg(feature = "binding")]
    pub fn pin(&self) -> Result<File> {
        let pin = || {
            Locker::new(&self.file)
                .and_then(|locker| locker.try_lock(PRESENCE_LOCK, Mode::Shared).map(|_| locker))
        };
        pin().map(Locker::into_file).map_err(|cause| self.place.io("open", cause))
    }

    pub fn is_durable(&self) -> bool {
        self.header.flags & Header::DURABLE != 0
    }

    /// Whether the name still means this file.
    pub fn is_named(&self) -> bool {
        names(&self.place, &self.file)
    }

    /// Whether the file was deleted.
    pub fn is_unlinked(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    fn remove_if_abandoned(&self, locker: &Locker) -> io::Result<bool> {
        remove_unless(&self.place, &self.file, self.header.id, locker, || {
            self.is_durable() && (self.worth_keeping)(self)
        })
    }

    /// Removes the segment at `place`, even a damaged one, unless a live process has it open or `keep`
    /// says so. Nobody can open it while `keep` runs. A file that is not ours stays, and gives its fault.
    pub fn remove_unless(place: &Place, keep: impl FnOnce() -> bool) -> Result<Result<(), Fault>> {
        let failed = |cause| place.io("remove", cause);
        if !place.path().symlink_metadata().map_err(failed)?.is_file() {
            return Ok(Err(Fault::Foreign));
        }
        let file = sys::file::open(&place.path()).map_err(failed)?;
        let id = match Header::read(&file).map_err(failed)? {
            Err(fault @ (Fault::Foreign | Fault::Version(_))) => return Ok(Err(fault)),
            header => header.map_or(0, |header| header.id),
        };
        remove_unless(place, &file, id, &Locker::new(&file).map_err(failed)?, keep).map_err(failed)?;
        Ok(Ok(()))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // Unlock first. Two closers that each upgraded in place would block one another.
        if self.presence.take().is_some() && self.origin.is_here() {
            let _ = Locker::new(&self.file).and_then(|locker| self.remove_if_abandoned(&locker));
        }
    }
}

fn names(place: &Place, file: &File) -> bool {
    let inode = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!((place.path().symlink_metadata().map(inode), file.metadata().map(inode)), (Ok(a), Ok(b)) if a == b)
}

fn remove_unless(
    place: &Place,
    file: &File,
    id: u64,
    locker: &Locker,
    keep: impl FnOnce() -> bool,
) -> io::Result<bool> {
    if !locker.try_lock(PRESENCE_LOCK, Mode::Exclusive)? || !names(place, file) || keep() {
        return Ok(false);
    }
    sidecar::remove(&sidecar::folder(place, id));
    fs::remove_file(place.path())?;
    Ok(true)
}

fn read_header(place: &Place, file: &File) -> Result<Header> {
    let failed = |cause| place.io("read", cause);
    let metadata = file.metadata().map_err(failed)?;
    if metadata.uid() != sys::process::user_id() && metadata.mode() & 0o002 != 0 {
        let (owner, remedy) = (metadata.uid(), "share segments through a group instead");
        return Err(Error::Invalid(format!(
            "{place} belongs to user {owner}, and anyone can write it\n  {remedy}"
        )));
    }
    Header::read(file).map_err(failed)?.map_err(|fault| match fault {
        Fault::Foreign => {
            Error::foreign(format!("cannot open {place}: {fault}\n  use another name or folder"))
        }
        Fault::Version(found) => Error::unsupported(place, found, VERSION),
        Fault::Length { .. } | Fault::Slots(_) => place.corrupt(fault),
    })
}

/// As [`sweep`], unless this process has just swept that folder.
fn sweep_now_and_then(place: &Place, worth_keeping: WorthKeeping) {
    static SWEPT: PerProcess<Mutex<HashMap<PathBuf, Instant>>> = PerProcess::new();
    let is_due = SWEPT.get().is_ok_and(|swept| {
        let mut swept = swept.lock();
        swept.retain(|_, when| when.elapsed() < SWEEP_INTERVAL);
        !swept.contains_key(place.folder()) && swept.insert(place.folder().into(), Instant::now()).is_none()
    });
    if is_due {
        sweep(place, worth_keeping);
    }
}

/// Removes each segment beside `place` that no process holds, unless it is durable and `worth_keeping`. Returns the
/// bytes that those take.
fn sweep(place: &Place, worth_keeping: WorthKeeping) -> u64 {
    let names = place.neighbours().inspect(|name| draft::remove_if_dead(place.folder(), name));
    let places = names.filter_map(|name| Place::new(Some(place.folder()), &name).ok());
    // What cannot be opened is another user's, or has just gone.
    places.filter_map(|place| collect(&place, worth_keeping).ok()).sum()
}

fn collect(place: &Place, worth_keeping: WorthKeeping) -> io::Result<u64> {
    if !place.path().symlink_metadata()?.is_file() {
        return Ok(0);
    }
    let file = sys::file::open(&place.path())?;
    if sys::lock::is_held(&file, PRESENCE_LOCK)? {
        return Ok(0);
    }
    let Ok(header) = Header::read(&file)? else { return Ok(0) };
    let bytes = file.metadata()?.blocks() * 512;
    let segment = Segment::map(place, file, header, worth_keeping)?;
    let is_removed = segment.remove_if_abandoned(&Locker::new(&segment.file)?)?;
    Ok(if is_removed { 0 } else { bytes })
}
