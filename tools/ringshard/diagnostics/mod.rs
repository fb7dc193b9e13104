//! The commands that look into segments.

mod doctor;
mod dump;
mod gc;
mod inspect;
mod ls;
mod metrics;
mod recorded;
mod text;
mod top;

use anyhow::Result;
use ringshard::inspect::Folder;

#[derive(clap::Subcommand)]
pub enum Diagnostics {
    Ls(ls::Ls),
    Inspect(inspect::Inspect),
    Dump(dump::Dump),
    Top(top::Top),
    Doctor(doctor::Doctor),
    Metrics(metrics::Metrics),
    Gc(gc::Gc),
}

impl Diagnostics {
    pub fn run(self) -> Result<()> {
        let folder = &Folder::new(None)?;
        match self {
            Self::Ls(ls) => ls.run(folder),
            Self::Inspect(inspect) => inspect.run(folder),
            Self::Dump(dump) => dump.run(folder),
            Self::Top(top) => top.run(folder),
            Self::Doctor(doctor) => doctor.run(folder),
            Self::Metrics(metrics) => metrics.run(folder),
            Self::Gc(gc) => gc.run(folder),
        }
    }
}
