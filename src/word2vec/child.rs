//! The entry point of a run's workers and shards.

use std::process::Command;

use serde::{Deserialize, Serialize};

use super::Model;
use super::batches::Batches;
use super::cbow::Cbow;
use super::plan::Plan;
use super::skip_gram::SkipGram;
use super::windows::Windows;
use crate::launch::{Scope, run_if_child};
use crate::shard::{Handlers, Shard};
use crate::{Error, Result};

/// Its arguments are the child's [`Role`] and the [`Plan`], as JSON.
const ENTRY_POINT: &str = "ringshard.train";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Role {
    Worker(usize),
    Shard(usize),
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Worker(index) => write!(f, "worker {index}"),
            Self::Shard(index) => write!(f, "shard {index}"),
        }
    }
}

/// If a [`Trainer`](super::Trainer) started this process, does a worker's or a shard's job and exits.
/// Otherwise it returns at once. Call it first thing in `main`.
///
/// ```
/// ringshard::word2vec::serve_if_child();
/// ```
pub fn serve_if_child() {
    run_if_child(ENTRY_POINT, |scope, arguments| match serde_json::from_str(arguments) {
        Ok((Role::Worker(index), plan)) => work(scope, &plan, index),
        Ok((Role::Shard(index), plan)) => shard(scope, &plan, index),
        Err(cause) => {
            Err(Error::Invalid(format!("the trainer is from another version of ringshard: {cause}")))
        }
    });
}

/// Makes the process that `command` starts take this role in [`serve_if_child`].
pub(super) fn assign(scope: &Scope, command: &mut Command, role: Role, plan: &Plan) {
    let arguments = serde_json::to_string(&(role, plan)).expect("a plan is plain data");
    scope.assign(command, ENTRY_POINT, &arguments);
}

fn work(scope: &Scope, plan: &Plan, index: usize) -> Result<()> {
    let connect = || -> Result<_> {
        let (mut outputs, receivers) = match plan.races() {
            false => (vec![plan.broadcast(scope, index).sender()?], plan.active_shards()),
            true => {
                ((0..plan.shards).map(|shard| plan.queue(scope, shard).sender()).collect::<Result<_>>()?, 1)
            }
        };
        scope.end_with_owner();
        outputs.iter_mut().try_for_each(|output| output.wait_for_receivers(receivers, None))?;
        Ok(outputs)
    };
    match plan.settings.model {
        Model::SkipGram => Batches::new(plan)?.run(index, &mut connect()?[0]),
        Model::Cbow => Windows::new(plan)?.run(index, &mut connect()?),
    }
}

/// Runs until the trainer, which counts the applied chunks, halts or kills it.
fn shard(scope: &Scope, plan: &Plan, index: usize) -> Result<()> {
    if index >= plan.active_shards() {
        scope.end_with_owner();
        loop {
            std::thread::park();
        }
    }
    let table = plan.table(scope).open()?;
    let mut inputs = match plan.races() {
        false => {
            (0..plan.workers).map(|worker| plan.broadcast(scope, worker).receiver()).collect::<Result<_>>()?
        }
        true => vec![plan.queue(scope, index).receiver()?],
    };
    let handlers = match plan.settings.model {
        Model::SkipGram => Handlers::new().with(SkipGram::new(plan, scope, index)?),
        Model::Cbow => Handlers::new().with(Cbow::new(plan, scope)?),
    };
    scope.end_with_owner();
    match Shard::join(&table, index)?.run(&mut inputs, handlers) {
        Err(Error::Cancelled) => Ok(()),
        done => done,
    }
}
