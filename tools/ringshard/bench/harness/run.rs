//! Runs cases in interleaved passes, with the floor probed in between.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ringshard::launch::{Job, Scope, run_if_child};
use ringshard::{Error, Queue};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::case::{Case, Part};
use super::machine::{Machine, NEAR_NS};
use super::sys;
use super::workload::Outcome;

const PROBE: Duration = Duration::from_millis(10);

/// One pass of one case.
pub struct Sample {
    pub outcomes: Vec<Outcome>,
    /// The floor's median before and after, where there are two cores.
    pub floors_ns: Option<[u64; 2]>,
}

impl Sample {
    /// Whether the cores were near or far. Nothing if that changed, or is not known.
    pub fn is_near(&self) -> Option<bool> {
        let [before, after] = self.floors_ns?.map(|floor| floor < NEAR_NS);
        (before == after).then_some(before)
    }
}

fn outcomes(scope: &Scope) -> Queue {
    Queue::named(scope.name("outcomes")).dir(scope.dir()).max_senders(256).keep_open(true)
}

fn entry_point(benchmark: &str) -> String {
    format!("ringshard.bench.{benchmark}")
}

/// If [`run_children`] started this process for this `benchmark`, calls `measure` with its arguments, sends the result
/// to the parent, and exits.
pub fn report_if_child<A: DeserializeOwned, R: Serialize>(
    benchmark: &str,
    measure: impl FnOnce(&Scope, A) -> Result<R>,
) {
    let report = |scope: &Scope, json: &str| -> Result<()> {
        let (core, arguments): (Option<usize>, A) = serde_json::from_str(json)?;
        scope.end_with_owner();
        if let Some(core) = core {
            sys::pin(core)?;
        }
        let outcome = measure(scope, arguments)?;
        Ok(outcomes(scope).sender()?.send(serde_json::to_vec(&outcome)?.as_slice())?)
    };
    run_if_child(&entry_point(benchmark), |scope, json| {
        // The library's own errors keep their kind, which decides the exit code.
        report(scope, json)
            .map_err(|error| error.downcast().unwrap_or_else(|other| Error::Invalid(format!("{other:#}"))))
    });
}

/// Runs this program again for each role, core and arguments, and returns what they report, in any order.
pub fn run_children<A: Serialize, R: DeserializeOwned>(
    benchmark: &str,
    children: impl ExactSizeIterator<Item = (String, Option<usize>, A)>,
) -> Result<Vec<R>> {
    let (mut job, count) = (Job::new("bench", None)?, children.len());
    let mut results = outcomes(job.scope()).receiver()?;
    for (role, core, arguments) in children {
        let mut command = crate::own_command();
        job.scope().assign(
            &mut command,
            &entry_point(benchmark),
            &serde_json::to_string(&(core, arguments))?,
        );
        job.spawn(role, command)?;
    }
    while let Some(exit) = job.wait(Duration::MAX)? {
        exit.check()?;
    }
    (0..count).map(|_| Ok(serde_json::from_slice(&results.try_recv::<[u8]>()?)?)).collect()
}

/// If [`in_processes`] started this process, plays its part and exits.
pub fn run_case_if_child(play: impl FnOnce(&Scope, &Case, Part) -> Result<Outcome>) {
    report_if_child("messaging", |scope, (case, part)| play(scope, &case, part));
}

/// One pass of a case, in processes that run this program again.
pub fn in_processes(machine: &Machine, case: &Case) -> Result<Vec<Outcome>> {
    let parts = case.parts();
    let children = parts.iter().enumerate().map(|(index, part)| {
        let core = (machine.is_pinned && parts.len() <= machine.cores.len()).then(|| machine.cores[index]);
        (format!("{part:?}").to_lowercase(), core, (case, part))
    });
    let outcomes: Vec<Outcome> = run_children("messaging", children)?;
    let add = |all: (u64, u64), one: &Outcome| {
        (all.0.wrapping_add(one.balance.0), all.1.wrapping_add(one.balance.1))
    };
    ensure!(
        outcomes.iter().fold((0, 0), add) == (0, 0),
        "the messages received are not those that were sent"
    );
    Ok(outcomes)
}

/// Each case's samples. `pass` runs one, and most cases leave that to [`in_processes`].
pub fn interleave(
    machine: &Machine,
    cases: &[Case],
    passes: usize,
    mut pass: impl FnMut(&Case) -> Result<Vec<Outcome>>,
) -> Result<Vec<Vec<Sample>>> {
    let style = ProgressStyle::with_template("{wide_bar} {msg:32} {eta} left")?;
    let bar = ProgressBar::new((passes * cases.len()) as u64)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let probe = || anyhow::Ok(machine.floor(PROBE)?.map(|floor| floor.value_at_quantile(0.5)));
    let (mut samples, mut before) = (cases.iter().map(|_| Vec::new()).collect::<Vec<_>>(), probe()?);
    for _ in 0..passes {
        for (case, samples) in cases.iter().zip(&mut samples) {
            bar.set_message(format!("{}, {} bytes", case.contestant(), case.size));
            let outcomes =
                pass(case).with_context(|| format!("{} with {} bytes", case.contestant(), case.size))?;
            let after = probe()?;
            samples.push(Sample { outcomes, floors_ns: before.zip(after).map(Into::into) });
            before = after;
            bar.inc(1);
        }
    }
    Ok(samples)
}
