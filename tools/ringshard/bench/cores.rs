//! The arguments that say where a benchmark's processes run.

use super::harness::machine::Machine;
use crate::command::error::Usage;

#[derive(clap::Args)]
pub struct Cores {
    /// The cores that the processes take in turn, senders or workers first [default: free ones, from the ledger]
    #[arg(long, value_delimiter = ',', value_name = "ID")]
    cores: Vec<usize>,
    /// Leave the processes to the scheduler
    #[arg(long, conflicts_with = "cores")]
    no_pin: bool,
    /// Run an endless shell loop on each core meanwhile
    #[arg(long)]
    busy: bool,
}

impl Cores {
    pub fn machine(&self, processes: usize) -> anyhow::Result<Machine> {
        let machine =
            Machine::new(&self.cores, !self.no_pin, processes).map_err(|error| Usage(error.to_string()))?;
        if self.busy { machine.keep_busy() } else { Ok(machine) }
    }
}
