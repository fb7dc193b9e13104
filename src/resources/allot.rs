//! Turns a request into particular resources, given those that are held.

use std::collections::BTreeMap;

use super::Resources;
use super::cores::{self, Site};
use super::entry::{Resource, Value};
use super::host::{core_ranges, cores_in};
use super::key::Key;
use crate::sys::process::current_core;

/// All of a core, in thousandths.
const WHOLE: u64 = 1000;

/// What one lease has.
#[derive(Clone, Default)]
pub(super) struct Grant {
    pub resources: Resources,
    /// Each of its cores, with the thousandths that it takes there.
    pub shares: Vec<(usize, u64)>,
}

#[derive(Clone)]
pub(super) struct Pool {
    total: Resources,
    /// A core that is shared is not here, and what is left of it counts among the cpus.
    pub free: Resources,
    loads: BTreeMap<usize, u64>,
}

impl Pool {
    pub fn new(total: Resources) -> Self {
        Self { free: total.clone(), total, loads: BTreeMap::new() }
    }

    pub fn take(&mut self, grant: &Grant) {
        self.free -= grant.resources.filter(|entry| !matches!(entry.name(), "cpus" | "cores"));
        // An item may have been given to another role since.
        for held in grant.resources.iter().filter(|held| !matches!(held.value, Value::Scalar(_))) {
            self.total
                .named(held.name())
                .iter()
                .for_each(|entry| self.free -= Resources::of(entry.key.clone(), held.value.clone()));
        }
        // By the core, since a holder may see other cores than this process does.
        for &(core, share) in &grant.shares {
            *self.loads.entry(core).or_default() += share;
            for entry in
                self.total.named("cores").iter().filter(|entry| entry.value.contains(&core_ranges([core])))
            {
                self.free -= Resources::of(entry.key.renamed("cores"), core_ranges([core]));
                self.free -= Resources::of(entry.key.renamed("cpus"), Value::Scalar(share));
            }
        }
    }

    /// Takes what the request asks for, unless it is not all free.
    pub fn allot(&mut self, request: &Resources) -> Option<Grant> {
        let mut grant = Grant::default();
        for entry in request.iter() {
            let part = match (entry.name(), &entry.value) {
                ("cores", Value::Ranges(_)) => {
                    let cores = cores_in(Some(&entry.value));
                    let is_free = self.free.get(&entry.key)?.contains(&entry.value);
                    self.on_cores(&entry.key, cores.into_iter().map(|core| (core, WHOLE)).collect())
                        .filter(|_| is_free)?
                }
                // Cores come first in a request, and count toward its cpus.
                ("cores" | "cpus", Value::Scalar(cpus)) => {
                    let had =
                        if let Some(Value::Scalar(had)) = grant.resources.get(&entry.key.renamed("cpus")) {
                            *had
                        } else {
                            0
                        };
                    self.on_cores(
                        &entry.key,
                        self.pick_cores(&entry.key.renamed("cores"), cpus.saturating_sub(had))?,
                    )?
                }
                _ => Grant { resources: self.pick(entry)?, shares: Vec::new() },
            };
            self.take(&part);
            grant.resources += part.resources;
            grant.shares.extend(part.shares);
        }
        Some(grant)
    }

    fn on_cores(&self, key: &Key, shares: Vec<(usize, u64)>) -> Option<Grant> {
        let cpus =
            Resources::of(key.renamed("cpus"), Value::Scalar(shares.iter().map(|share| share.1).sum()));
        let cores = Resources::of(key.renamed("cores"), core_ranges(shares.iter().map(|share| share.0)));
        self.free.contains(&cpus).then(|| Grant { resources: cpus + cores, shares })
    }

    fn pick_cores(&self, key: &Key, cpus: u64) -> Option<Vec<(usize, u64)>> {
        let (whole, fraction) = ((cpus / WHOLE) as usize, cpus % WHOLE);
        let ours = cores_in(self.total.get(key));
        let fits =
            |(core, load): &(&usize, &u64)| fraction > 0 && **load + fraction <= WHOLE && ours.contains(core);
        let shared = self.loads.iter().filter(fits).max_by_key(|(_, load)| **load).map(|(core, _)| *core);
        // From this process's core on, so that jobs with separate ledgers are less likely to meet.
        let (mut free, here) = (cores_in(self.free.get(key)), current_core());
        free.sort_by_key(|core| *core < here);
        let count = whole + usize::from(fraction > 0 && shared.is_none());
        let chosen = Some(cores::choose(&free, &Vec::from_iter(self.loads.keys().copied()), count, Site::of))
            .filter(|chosen| chosen.len() == count)?;
        Some(
            chosen
                .into_iter()
                .chain(shared)
                .enumerate()
                .map(|(index, core)| (core, if index < whole { WHOLE } else { fraction }))
                .collect(),
        )
    }

    /// The entry itself or, for a whole number of a set or of ranges, that many of the first that are free.
    fn pick(&self, entry: &Resource) -> Option<Resources> {
        let count = if let Value::Scalar(amount) = entry.value {
            (amount % 1000 == 0).then_some(amount / 1000)
        } else {
            None
        };
        let value = match (self.free.get(&entry.key)?, count) {
            (Value::Set(items), Some(count)) if count <= items.len() as u64 => {
                Value::Set(Box::new(items.iter().take(count as usize).cloned().collect()))
            }
            (Value::Ranges(spans), Some(mut count)) => {
                let take = |&[start, end]: &[u64; 2]| {
                    let further = count.checked_sub(1)?.min(end - start);
                    count -= further + 1;
                    Some([start, start + further])
                };
                Some(Value::Ranges(spans.iter().map_while(take).collect())).filter(|_| count == 0)?
            }
            (free, _) => free.contains(&entry.value).then(|| entry.value.clone())?,
        };
        Some(Resources::of(entry.key.clone(), value))
    }
}
