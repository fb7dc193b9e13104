//! `ringshard completions`

use std::io::{self, Write};

use anyhow::Result;
use clap_complete::Shell;

/// Print a script that completes this command in a shell
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard completions bash > ~/.local/share/bash-completion/completions/ringshard"
)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut command: clap::Command) -> Result<()> {
        // The generator panics if its output is closed.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "ringshard", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
