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
}

impl Cores {
    pub fn machine(&self, processes: usize) -> Result<Machine, Usage> {
        Machine::new(&self.cores, !self.no_pin, processes).map_err(|error| Usage(error.to_string()))
    }
}
