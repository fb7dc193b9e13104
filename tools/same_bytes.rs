//! Trains each model on a corpus, for `tools/install-check.sh aarch64` to compare the files of two architectures.
//!
//! usage: same_bytes CORPUS FOLDER [EMULATOR...]

use std::path::Path;
use std::process::Command;

use ringshard::word2vec::{Model, Settings, Trainer, serve_if_child};

fn main() -> ringshard::Result<()> {
    serve_if_child();
    let [program, corpus, folder, emulator @ ..] = &Vec::from_iter(std::env::args())[..] else {
        return Err(ringshard::Error::Invalid("name a corpus and a folder".into()));
    };
    for (model, hs) in
        [Model::SkipGram, Model::Cbow].into_iter().flat_map(|model| [(model, false), (model, true)])
    {
        let mut settings = Settings::default();
        (settings.model, settings.hs, settings.epochs, settings.min_count) = (model, hs, 2, 2);
        let line = [emulator, std::slice::from_ref(program)].concat();
        let trainer = Trainer::new(settings).command(move |_| {
            let mut command = Command::new(&line[0]);
            command.args(&line[1..]);
            command
        });
        let (vectors, report) = trainer.train(&[corpus])?;
        println!(
            "{model:?}, hs {hs}: {} words on {} shard(s) with {}",
            vectors.len(),
            report.shards,
            report.simd
        );
        vectors.save(Path::new(folder).join(format!("{model:?}-{hs}.bin")))?;
    }
    Ok(())
}
