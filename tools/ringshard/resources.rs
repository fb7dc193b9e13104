//! `ringshard resources`

use std::io::{self, Write};

use anyhow::Result;
use ringshard::resources::{Holder, Ledger, Resources};
use serde_json::json;

use crate::command::output::{self, printable};

/// Show this host's resources, what is free, and who holds the rest
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard resources --json", args_conflicts_with_subcommands = true)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print resources in their canonical form, or compute with two
    #[command(
        after_help = "Example:\n  ringshard resources calc 'cpus:4;ports:[80-90]' sub 'cpus:1.5;ports:[85-85]'"
    )]
    Calc {
        #[arg(allow_hyphen_values = true)]
        a: String,
        #[arg(requires = "b")]
        operation: Option<Operation>,
        #[arg(allow_hyphen_values = true)]
        b: Option<String>,
    },
    /// Override the detected total, add to it, or reserve some for a role; {} undoes that
    #[command(after_help = "Example:\n  ringshard resources set 'gpus:{0,1};mem:8192;cpus(trainer):1'")]
    Set { spec: String },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Operation {
    Add,
    Sub,
    Contains,
    Equal,
}

fn calculate(a: &str, rest: Option<(Operation, String)>) -> Result<String> {
    let a: Resources = a.parse()?;
    let Some((operation, b)) = rest else { return Ok(a.to_string()) };
    let b: Resources = b.parse()?;
    Ok(match operation {
        Operation::Add => a.checked_add(&b)?.to_string(),
        Operation::Sub => (a - b).to_string(),
        Operation::Contains => a.contains(&b).to_string(),
        Operation::Equal => (a == b).to_string(),
    })
}

impl Command {
    pub fn run(self) -> Result<()> {
        let status = match self.action {
            Some(Action::Calc { a, operation, b }) => {
                return Ok(writeln!(
                    io::stdout(),
                    "{}",
                    printable(calculate(&a, operation.zip(b))?.as_bytes())
                )?);
            }
            Some(Action::Set { spec }) => Ledger::open(None)
                .and_then(|ledger| ledger.amend(&spec.parse()?).and_then(|()| ledger.status()))?,
            None => Ledger::open(None)?.status()?,
        };
        if self.json {
            let describe = |Holder { purpose, peer, resources, .. }: &Holder| json!({ "purpose": purpose, "pid": peer.pid, "name": peer.name, "state": peer.state.to_string(), "resources": resources.to_string() });
            let [holders, waiting] = [false, true].map(|wanted| {
                Vec::from_iter(status.holders.iter().filter(|one| one.is_waiting == wanted).map(describe))
            });
            return Ok(output::json(
                &json!({ "total": status.total.to_string(), "free": status.free.to_string(), "holders": holders, "waiting": waiting }),
            )?);
        }
        let lines = [format!("total  {}", status.total), format!("free   {}", status.free)]
            .into_iter()
            .chain(status.holders.iter().map(Holder::to_string));
        Ok(lines.into_iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line.as_bytes())))?)
    }
}
