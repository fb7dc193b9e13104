//! `ringshard eval`

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ringshard::word2vec::{AnalogyScore, Vectors};
use serde_json::{Value, json};

use crate::command::output::{self, printable};

/// Score vectors on word pairs (Spearman) and analogies (3CosAdd), ignoring case
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard eval vectors.bin --pairs wordsim353.tsv --analogies questions-words.txt",
    group = clap::ArgGroup::new("files").required(true).multiple(true)
)]
pub struct Eval {
    /// word2vec text or binary, GloVe text, or safetensors, compressed or not
    vectors: PathBuf,
    /// Two words and a number on each line, separated by tabs, commas or spaces; may be repeated
    #[arg(long, value_name = "FILE", group = "files")]
    pairs: Vec<PathBuf>,
    /// Four words on each line, and ": name" before each section; may be repeated
    #[arg(long, value_name = "FILE", group = "files")]
    analogies: Vec<PathBuf>,
    /// Print the scores as JSON
    #[arg(long)]
    json: bool,
}

fn coverage(covered: usize, total: usize) -> String {
    format!(
        "on {covered} of {total}, {:.1}% out of vocabulary",
        100.0 * (total - covered) as f64 / total.max(1) as f64
    )
}

fn line(name: &str, score: &AnalogyScore) -> String {
    let accuracy = score.accuracy.map_or("unknown".into(), |accuracy| format!("{:.2}%", 100.0 * accuracy));
    format!("{name}: accuracy {accuracy} {}\n", coverage(score.covered, score.total))
}

fn labelled(key: &str, label: &str, score: impl serde::Serialize) -> Value {
    let mut value = json!(score);
    value[key] = label.into();
    value
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let (vectors, shown) =
            (Vectors::load(&self.vectors)?, |path: &Path| printable(path.as_os_str().as_bytes()));
        let (mut text, mut pairs, mut analogies) = (String::new(), Vec::new(), Vec::new());
        for path in &self.pairs {
            let score = vectors.score_pairs(path)?;
            let spearman = score.spearman.map_or("unknown".into(), |spearman| format!("{spearman:.4}"));
            text +=
                &format!("{}: Spearman {spearman} {}\n", shown(path), coverage(score.covered, score.total));
            pairs.push(labelled("file", &path.to_string_lossy(), score));
        }
        for path in &self.analogies {
            let score = vectors.score_analogies(path)?;
            text += &line(&shown(path), &score);
            text.extend(
                score
                    .sections
                    .iter()
                    .map(|(name, score)| line(&format!("  {}", printable(name.as_bytes())), score)),
            );
            let mut value = labelled("file", &path.to_string_lossy(), &score);
            value["sections"] =
                score.sections.iter().map(|(name, score)| labelled("name", name, score)).collect();
            analogies.push(value);
        }
        Ok(if self.json {
            output::json(&json!({ "pairs": pairs, "analogies": analogies }))
        } else {
            write!(io::stdout(), "{text}")
        }?)
    }
}
