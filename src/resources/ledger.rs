//! The ledger of leases, as a segment.
//!
//! Whoever holds slot 0 may take leases. Each other slot is a lease, or a place in the queue, for as long as its peer
//! is present; so the kernel ends it at a death. Its record, in the body, is written before the slot is published: a
//! length, and then lines for the holder, its ticket in the queue or 0, the resources, and `core:thousandths` for each
//! core.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::allot::{Grant, Pool};
use super::{Resources, host};
use crate::channel::is_worth_keeping;
use crate::segment::layout::{Parameters, body_offset};
use crate::segment::{Kind, Peer, Place, Role, Segment, SlotToken, Spec};
use crate::sys::sync::fence;
use crate::wait::{Deadline, retry, retry_every};
use crate::{Error, PeerInfo, PeerState, Result};

pub(crate) const NAME: &str = "ringshard.ledger";
const SLOTS: usize = 4096;
const RECORD_BYTES: usize = 16 << 10;
/// Taking leases needs a few milliseconds, unless that process is stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

const fn record_offset(slot: usize) -> usize {
    body_offset(SLOTS) + slot * RECORD_BYTES
}

/// Who has which of this host's resources. It needs no daemon, and is cooperative: it binds only those who ask it.
///
/// ```
/// use ringshard::resources::Ledger;
///
/// # let folder = tempfile::tempdir()?;
/// let ledger = Ledger::open(Some(folder.path()))?;
/// let lease = ledger.lease(&"cpus:0.5;mem:16".parse()?, "my job")?;
/// assert_eq!((lease.cores().len(), ledger.status()?.holders.len()), (1, 1));
/// drop(lease);
/// assert!(ledger.status()?.holders.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Ledger {
    segment: Arc<Segment>,
}

/// Resources that are held until this is dropped, or the process ends. [`Ledger`] has an example.
pub struct Lease {
    grant: Grant,
    _peer: Peer,
}

impl Lease {
    /// What was asked for, with the particular cores and items that it got.
    pub fn resources(&self) -> &Resources {
        &self.grant.resources
    }

    /// The cores to pin to.
    pub fn cores(&self) -> Vec<usize> {
        self.grant.shares.iter().map(|share| share.0).collect()
    }
}

/// The ledger at one moment. [`Ledger`] has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// All that there is, as this process sees it.
    pub total: Resources,
    /// What nobody holds.
    pub free: Resources,
    /// The leases, and those who wait for one.
    pub holders: Vec<Holder>,
}

/// One line of a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holder {
    /// What the lease is for.
    pub purpose: String,
    /// The process that holds it.
    pub peer: PeerInfo,
    /// What it holds, or waits for.
    pub resources: Resources,
    /// Whether it only waits.
    pub is_waiting: bool,
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = if self.is_waiting { "waits for" } else { "holds" };
        write!(
            f,
            "{:?} (pid {}, {:?}) {verb} {}",
            self.purpose, self.peer.pid, self.peer.name, self.resources
        )
    }
}

type Waiting<'a> = &'a mut dyn FnMut(&Error) -> Result<()>;

struct Record {
    holder: Holder,
    ticket: u64,
    grant: Grant,
}

impl Ledger {
    /// The ledger in this folder. The default is `$RINGSHARD_DIR`, or else the user's own folder in `/dev/shm`.
    pub fn open(folder: Option<&Path>) -> Result<Self> {
        let (parameters, bytes) = (Parameters::default(), record_offset(SLOTS));
        let spec = Spec {
            version: Spec::NEWEST,
            slots: SLOTS,
            parameters,
            bytes,
            allocated: Vec::new(),
            flags: 0,
            group_access: true,
        };
        let segment = Segment::open(Place::new(folder, NAME)?, Kind::Ledger, Some(&spec), is_worth_keeping)?;
        if (segment.header().slots(), segment.header().bytes) != (SLOTS, bytes as u64) {
            return Err(segment.misfit());
        }
        Ok(Self { segment: Arc::new(segment) })
    }

    /// Amends the detected total, for all who use this folder, in place of any earlier amendments. An unreserved entry
    /// replaces the detected one of its name, and a reserved one is otherwise taken out of it. This needs the feature
    /// `files`.
    #[cfg(feature = "files")]
    pub fn amend(&self, amendments: &Resources) -> Result<()> {
        let _lock = self.lock()?;
        host::amend(self.segment.place().folder(), amendments)
    }

    /// The total, what is free, and who holds the rest. This takes no lock.
    pub fn status(&self) -> Result<Status> {
        let (total, records) = (host::total(self.segment.place().folder())?, self.records()?);
        Ok(Status {
            free: pool(&total, &records).free,
            total,
            holders: records.into_iter().map(|record| record.holder).collect(),
        })
    }

    /// Takes all of `request`, or fails at once with [`Error::Busy`]. `cpus` come with particular cores, and a whole
    /// number of a set or of ranges with that many items.
    pub fn lease(&self, request: &Resources, purpose: &str) -> Result<Lease> {
        Ok(self.lease_each(request, &[purpose.into()], None)?.remove(0))
    }

    /// Takes `request` once for each purpose, all or none. With `waiting`, it queues behind those who want resources of
    /// the same names, and calls that with the reason many times a second; its error ends the wait.
    pub fn lease_each(
        &self,
        request: &Resources,
        purposes: &[String],
        mut waiting: Option<Waiting<'_>>,
    ) -> Result<Vec<Lease>> {
        let (allot, mut place) =
            (|mut pool: Pool| purposes.iter().map(|_| pool.allot(request)).collect::<Option<Vec<_>>>(), None);
        let asked = if purposes.len() == 1 {
            request.to_string()
        } else {
            format!("{} times {request}", purposes.len())
        };
        loop {
            let (lock, total, records) =
                (self.lock()?, host::total(self.segment.place().folder())?, self.records()?);
            let (pool, own_ticket) =
                (pool(&total, &records), place.as_ref().map_or(u64::MAX, |(ticket, _)| *ticket));
            let is_ahead = |record: &Record| {
                let competes =
                    record.holder.resources.iter().any(|theirs| !request.named(theirs.name()).is_empty());
                (1..own_ticket).contains(&record.ticket)
                    && competes
                    && record.holder.peer.state != PeerState::Stopped
            };
            if let Some(grants) =
                allot(pool.clone()).filter(|_| waiting.is_none() || !records.iter().any(is_ahead))
            {
                let write = |(grant, purpose): (Grant, &String)| {
                    Ok(Lease { _peer: self.write(purpose, 0, &grant)?, grant })
                };
                return grants.into_iter().zip(purposes).map(write).collect();
            }
            let holders: String = records
                .iter()
                .filter(|record| record.ticket != own_ticket)
                .take(21)
                .map(|record| format!("\n  {}", record.holder))
                .collect();
            let holders = holders
                + if records.len() > 21 { "\n  and more, which `ringshard resources` lists" } else { "" };
            let is_possible = allot(Pool::new(total.clone())).is_some();
            let beyond = if is_possible {
                String::new()
            } else {
                let unknown = request.iter().find(|entry| total.named(entry.name()).is_empty());
                let unknown =
                    unknown.map_or(String::new(), |entry| format!(", and so no {:?}", entry.name()));
                format!("\n  that is more than the whole host has: {total}{unknown}")
            };
            let refusal =
                Error::busy(format!("cannot lease {asked}\n  free: {}{holders}{beyond}", pool.free));
            let Some(waiting) = waiting.as_mut().filter(|_| is_possible) else { return Err(refusal) };
            if place.is_none() {
                let ticket = records.iter().map(|record| record.ticket).max().unwrap_or(0).saturating_add(1);
                place = Some((
                    ticket,
                    self.write(
                        purposes.first().map_or("", String::as_str),
                        ticket,
                        &Grant { resources: request.clone(), shares: Vec::new() },
                    )?,
                ));
            }
            drop(lock);
            waiting(&refusal)?;
            // Each attempt takes the lock, so it waits for a sign that one is worth it.
            let has_anyone_left = || Ok((self.present()?.len() < records.len()).then_some(()));
            retry_every(POLL, Deadline::After(10 * POLL), has_anyone_left)?;
        }
    }

    /// Takes the ledger's lock. It gives up only if one holder keeps that for too long.
    fn lock(&self) -> Result<Peer> {
        let attempt = || match Peer::join(&self.segment, Role::Keeper, 0..1, |_| Ok(())) {
            Err(Error::Busy { .. }) => Ok(None),
            Ok(_) if self.segment.is_unlinked() => Err(self.segment.removed()),
            joined => joined.map(|(peer, ())| Some(peer)),
        };
        let mut generation = self.segment.state(0).generation();
        let mut since = Instant::now();
        loop {
            if let Some(peer) = retry(Deadline::After(LOCK_TIMEOUT / 16), attempt)? {
                return Ok(peer);
            }
            if self.segment.state(0).generation() != generation {
                generation = self.segment.state(0).generation();
                since = Instant::now();
            } else if since.elapsed() > LOCK_TIMEOUT
                && let Some(peer) = self.segment.describe_locker(0, Role::Keeper)
            {
                let (place, remedy) = (self.segment.place(), "continue that process, or end it");
                let message = format!(
                    "timed out after {LOCK_TIMEOUT:?} waiting for the ledger {place}: {peer} has its lock, and is {}\n  {remedy}",
                    peer.state
                );
                return Err(Error::TimedOut { message, peer: Some(peer.into()) });
            }
        }
    }

    fn present(&self) -> Result<Vec<usize>> {
        self.segment.probe(&(1..SLOTS))?;
        Ok(self.segment.used(&(1..SLOTS)).filter(|slot| self.segment.state(*slot).is_present()).collect())
    }

    fn records(&self) -> Result<Vec<Record>> {
        let read = |slot: usize| {
            let (state, region, peer) =
                (self.segment.state(slot), self.segment.region(), self.segment.describe(slot));
            let mut text =
                vec![0; (region.atomic(record_offset(slot)).load(Relaxed) as usize).min(RECORD_BYTES - 8)];
            region.load(record_offset(slot) + 8, &mut text);
            // Pairs with the fence in `write`: a copy with a successor's bytes shows a later state.
            fence(Acquire);
            let record = || {
                parse(&String::from_utf8_lossy(&text), peer).ok_or_else(|| {
                    self.segment.corrupt(format_args!("the lease in slot {slot} cannot be read"))
                })
            };
            (state.is_present() && self.segment.state(slot) == state).then(record)
        };
        self.present()?.into_iter().filter_map(read).collect()
    }

    /// The caller holds the lock.
    fn write(&self, purpose: &str, ticket: u64, grant: &Grant) -> Result<Peer> {
        let shares: String = grant.shares.iter().map(|(core, share)| format!("{core}:{share} ")).collect();
        let purpose = purpose[..purpose.floor_char_boundary(200)].replace(char::is_control, " ");
        let text = format!("{purpose}\n{ticket}\n{}\n{shares}", grant.resources);
        if text.len() > RECORD_BYTES - 8 {
            return Err(Error::Invalid(format!(
                "a lease takes up to 16 KiB as text, not {} bytes",
                text.len()
            )));
        }
        let first = (1..SLOTS).find(|slot| !self.segment.state(*slot).is_present()).unwrap_or(1);
        let prepare = |token: &SlotToken| {
            let slot = token.slot();
            self.segment.allocate(record_offset(slot), 8 + text.len())?;
            // Pairs with the fence in `records`.
            fence(std::sync::atomic::Ordering::Release);
            self.segment.region().atomic(record_offset(slot)).store(text.len() as u64, Relaxed);
            self.segment.region().store(record_offset(slot) + 8, text.as_bytes());
            Ok(())
        };
        Peer::join(&self.segment, Role::Holder, first..SLOTS, prepare).map(|(peer, ())| peer)
    }
}

fn parse(text: &str, peer: PeerInfo) -> Option<Record> {
    let [purpose, ticket, resources, shares] = text.split('\n').collect::<Vec<_>>()[..] else { return None };
    let share = |share: &str| {
        share
            .split_once(':')
            .and_then(|(core, share)| core.parse().ok().zip(share.parse::<u16>().ok().map(u64::from)))
    };
    let (ticket, grant) = (
        ticket.parse().ok()?,
        Grant {
            resources: resources.parse().ok()?,
            shares: shares.split_whitespace().map(share).collect::<Option<_>>()?,
        },
    );
    Some(Record {
        holder: Holder {
            purpose: purpose.into(),
            peer,
            resources: grant.resources.clone(),
            is_waiting: ticket > 0,
        },
        ticket,
        grant,
    })
}

fn pool(total: &Resources, records: &[Record]) -> Pool {
    let mut pool = Pool::new(total.clone());
    records.iter().filter(|record| record.ticket == 0).for_each(|record| pool.take(&record.grant));
    pool
}

impl std::fmt::Debug for Ledger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Ledger {}", self.segment.place())
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lease of {}", self.grant.resources)
    }
}
