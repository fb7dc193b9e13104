//! The `ringshard` command. It uses the library's public API alone. The crate that includes it gives it
//! `own_command`, which starts it again.

mod bench;
mod completions;
mod demo;
mod diagnostics;
mod error;
mod eval;
mod export;
mod interrupt;
mod lane;
mod output;
mod payload;
mod queue;
mod record;
mod recording;
mod recv;
mod replay;
mod resources;
pub mod rows;
mod run;
mod send;
mod shard;
mod similar;
mod sys;
mod train;
mod units;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};

use clap::{CommandFactory, Parser};
use ringshard::Error;

use error::{Remedy, Usage};

/// Zero-copy shared-memory IPC, and training in shard processes.
#[derive(Parser)]
#[command(name = "ringshard", version, after_help = "Example:\n  ringshard demo")]
enum Command {
    Demo(demo::Demo),
    Train(train::Train),
    Similar(similar::Similar),
    Eval(eval::Eval),
    Send(send::Send),
    Recv(recv::Recv),
    #[command(subcommand)]
    Lane(lane::Lane),
    Record(record::Record),
    Replay(replay::Replay),
    Export(export::Export),
    Shard(shard::Shard),
    Save(shard::Save),
    Load(shard::Load),
    Run(run::Run),
    Resources(resources::Command),
    #[command(flatten)]
    Diagnostics(diagnostics::Diagnostics),
    #[command(subcommand)]
    Bench(bench::Bench),
    Completions(completions::Completions),
}

/// Returns the exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    // Otherwise its children would be called `exe` or `python`.
    let _ = sys::set_process_name(c"ringshard");
    // A write past `ulimit -f` then fails, and says so. Unlike ignoring it, a handler is not passed on to children.
    let _ = signal_hook::flag::register(
        signal_hook::consts::SIGXFSZ,
        std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false)),
    );
    run::guard_if_child();
    ringshard::word2vec::serve_if_child();
    bench::run_if_child();
    ringshard::shard::serve_if_child();
    let command = Command::try_parse_from(arguments).unwrap_or_else(|error| {
        let text = error.to_string();
        if !text.contains(|character| character != '\n' && output::is_dangerous(character)) {
            error.exit();
        }
        text.lines()
            .for_each(|line| drop(writeln!(std::io::stderr(), "{}", output::printable(line.as_bytes()))));
        std::process::exit(error.exit_code())
    });
    let done = match command {
        Command::Demo(demo) => demo.run(),
        Command::Train(train) => train.run(),
        Command::Similar(similar) => similar.run(),
        Command::Eval(eval) => eval.run(),
        Command::Send(send) => send.run(),
        Command::Recv(recv) => recv.run(),
        Command::Lane(lane) => lane.run(),
        Command::Record(record) => record.run(),
        Command::Replay(replay) => replay.run(),
        Command::Export(export) => export.run(),
        Command::Shard(shard) => shard.run(),
        Command::Save(save) => save.run(),
        Command::Load(load) => load.run(),
        Command::Run(run) => run.run(),
        Command::Resources(resources) => resources.run(),
        Command::Diagnostics(diagnostics) => diagnostics.run(),
        Command::Bench(bench) => bench.run(),
        Command::Completions(completions) => completions.run(Command::command()),
    };
    let Err(error) = done else { return 0 };
    let code = match (error.downcast_ref::<Error>(), error.downcast_ref::<std::io::Error>()) {
        (Some(Error::Io { cause, .. }), _) | (_, Some(cause))
            if cause.kind() == ErrorKind::BrokenPipe && output::is_closed() =>
        {
            return 0;
        }
        (Some(Error::Cancelled), _) => interrupt::exit(),
        (Some(Error::PeerDied(_)), _) => 3,
        (Some(Error::TimedOut { .. }), _) => 4,
        _ if error.is::<Usage>() => 2,
        _ => error.downcast_ref::<run::Failure>().map_or(1, |failure| failure.code),
    };
    let _ = match error.downcast_ref::<Remedy>() {
        Some(remedy) => writeln!(std::io::stderr(), "error: {}\n  {remedy}", error.root_cause()),
        None => writeln!(std::io::stderr(), "error: {error:#}"),
    };
    code
}
