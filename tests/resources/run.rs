//! `ringshard run`

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringshard::group::{Group, Reduction};
use ringshard::resources::Ledger;
use ringshard::{Queue, Wait};

use crate::common::{Process, files_in, folder, say, wait_until};
use crate::{command, outcome};

fn run(folder: &Path, flags: &str, script: &str) -> Command {
    let mut command = command(folder, &["run"]);
    command.args(flags.split(' ')).args(["--", "sh", "-c", script]).env_remove("OMP_NUM_THREADS");
    command
}

fn start(mut command: Command) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, lines)
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_get_their_variables_and_arguments_and_their_lines_stay_whole() {
    let (folder, script) =
        (folder(), r#"printf "$RANK $LOCAL_RANK/$WORLD_SIZE "; sleep 0.05; printf '%s' "$MASTER_PORT $0""#);
    let (code, output, _) =
        outcome(run(folder.path(), "-n 3 --prefix", script).arg("$HOME; *").env("MASTER_PORT", "7"));
    assert_eq!(
        (code, sorted(&output)),
        (0, vec!["[0] 0 0/3 7 $HOME; *", "[1] 1 1/3 7 $HOME; *", "[2] 2 2/3 7 $HOME; *"])
    );
    assert_eq!(files_in(folder.path()), 0);
}

#[test]
#[ignore = "a rank of the test below"]
fn reduce() {
    let Ok(mut group) = Group::from_env() else { return };
    let mut sum = [group.rank() as i32];
    group.all_reduce(&mut sum, Reduction::Sum).unwrap();
    println!("sum {}", sum[0]);
}

#[test]
fn the_ranks_form_a_group() {
    let folder = folder();
    let mut command =
        run(folder.path(), "-n 5 --prefix", r#""$0" --ignored --exact run::reduce --nocapture"#);
    let (code, output, _) = outcome(command.arg(std::env::current_exe().unwrap()));
    assert_eq!((code, output.matches("sum 10").count()), (0, 5));
}

#[test]
fn a_lease_pins_and_what_does_not_fit_is_refused_or_queued() {
    let folder = folder();
    let ledger = Ledger::open(Some(folder.path())).unwrap();
    let all = ledger.lease(&ledger.status().unwrap().total.named("cpus"), "greedy").unwrap();
    let script = r#"echo "$RINGSHARD_LEASE $OMP_NUM_THREADS" $(grep Cpus_allowed_list /proc/self/status)"#;
    let (code, _, errors) = outcome(&mut run(folder.path(), "-n 1 --resources cpus:0.5", script));
    assert!(
        code == 1 && ["cannot lease cpus:0.5", "free: ", "greedy"].iter().all(|part| errors.contains(part)),
        "{errors}"
    );
    assert_eq!(outcome(&mut run(folder.path(), "-n 1 --wait --resources cpus:5000", script)).0, 1);

    let (mut waiter, mut lines) = start(run(folder.path(), "-n 1 --wait --resources cpus:0.5", script));
    wait_until("it queues", || {
        outcome(&mut command(folder.path(), &["resources"])).1.contains("waits for cpus:0.5")
    });
    drop(all);
    let line = lines.next().unwrap().unwrap();
    let core = line.rsplit(' ').next().unwrap();
    assert_eq!(line, format!("cores:[{core}-{core}];cpus:0.5 1 Cpus_allowed_list: {core}"));
    assert!(waiter.wait().unwrap().success());
}

#[test]
fn a_failure_stops_the_others_and_is_named() {
    let folder = folder();
    for (end, expected, cause) in [("exit 7", 7, "exit code 7"), ("kill -9 $$", 3, "died of SIGKILL")] {
        // The output stays open for as long as any `sleep` lives.
        let (code, _, errors) =
            outcome(&mut run(folder.path(), "-n 3", &format!("[ $RANK = 1 ] && {end}; sleep 600; true")));
        assert!(code == expected && errors.contains("rank 1 (pid") && errors.contains(cause), "{errors}");
    }
    // A rank with a group of its own.
    let script = "[ $RANK = 1 ] && sleep 0.2 && exit 7; exec timeout 600 sleep 600";
    assert_eq!(outcome(&mut run(folder.path(), "-n 2", script)).0, 7);
    let flaky = |restarts| {
        outcome(&mut run(folder.path(), &format!("-n 2 --restarts {restarts}"), "[ $RINGSHARD_RESTART = 2 ]"))
            .0
    };
    assert_eq!((flaky(1), flaky(2)), (1, 0));
    assert_eq!(outcome(&mut command(folder.path(), &["run", "-n", "1", "--", "/no/such/program"])).0, 1);
}

#[test]
fn signals_are_passed_on() {
    let folder = folder();
    let (mut launcher, mut lines) = start(run(
        folder.path(),
        "-n 2",
        "trap 'echo heard; exit' TERM; echo ready; while :; do sleep 0.02; done",
    ));
    assert!(lines.by_ref().take(2).all(|line| line.unwrap() == "ready"));
    kill(Pid::from_raw(launcher.id() as i32), Signal::SIGTERM).unwrap();
    assert!(lines.map(Result::unwrap).any(|line| line == "heard"));
    launcher.wait().unwrap();
}

#[test]
fn g4_a_killed_launcher_takes_its_processes_and_their_children() {
    let folder = folder();
    let (mut launcher, lines) =
        start(run(folder.path(), "-n 2 --resources mem:1", "sleep 600 & echo $$; echo $!; wait"));
    let pids: Vec<_> = lines.take(4).map(Result::unwrap).collect();
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    wait_until("all have ended", || {
        pids.iter().all(|pid| std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty())
    });
    wait_until("the folder is empty", || files_in(folder.path()) == 0);
}

pub fn spin(args: &[String]) {
    let mut receiver = Queue::named(&args[1]).dir(&args[0]).wait(Wait::Spin).receiver().unwrap();
    say("ready");
    let _ = receiver.recv::<u8>();
}

#[test]
fn doctor_reports_two_spinning_peers_on_one_core() {
    let (folder, core) = (folder(), nix::sched::sched_getcpu().unwrap().to_string());
    let peers = ["a", "b"].map(|name| {
        Process::spawn_under(&["taskset", "-c", &core], spin, &[folder.path().to_str().unwrap(), name])
    });
    peers.iter().for_each(|peer| peer.expect("ready"));
    let (_, output, _) = outcome(&mut command(folder.path(), &["doctor", "--json"]));
    assert!(output.contains("core-shared") && output.contains(&format!("same core, {core}")), "{output}");
}

#[test]
fn a_trainer_with_no_free_core_says_so_and_runs() {
    let (folder, files) = (folder(), folder());
    let ledger = Ledger::open(Some(folder.path())).unwrap();
    let _all = ledger.lease(&ledger.status().unwrap().total.named("cpus"), "greedy").unwrap();
    std::fs::write(files.path().join("corpus"), "a b c\n".repeat(100)).unwrap();
    let (code, _, errors) = outcome(
        command(folder.path(), &["train", "corpus", "-o", "out", "--sample", "0"]).current_dir(&files),
    );
    assert!(code == 0 && errors.contains("unpinned"), "{errors}");
}

#[test]
fn a_job_removes_only_what_dead_jobs_of_its_own_pid_namespace_left() {
    let folder = folder();
    let start = || ringshard::launch::Job::new("kind", Some(folder.path())).unwrap().scope().name("q");
    let ours = start().split('.').nth(2).unwrap().to_owned();
    let theirs = format!("{:012x}", u64::from_str_radix(&ours, 16).unwrap() ^ 1 << 32);
    let names = [ours, theirs].map(|tag| format!("kind.{}.{tag}.q", i32::MAX));
    names
        .iter()
        .for_each(|name| Queue::named(name).dir(folder.path()).sender().unwrap().send(&1_u8).unwrap());
    start();
    assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, true]);
}

#[test]
fn the_launcher_ends_by_the_signal_that_ended_its_processes() {
    let folder = folder();
    let (mut launcher, mut lines) =
        start(run(folder.path(), "-n 1 --resources mem:1", "echo ready; exec sleep 600"));
    lines.next();
    kill(Pid::from_raw(launcher.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(launcher.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
    assert_eq!(files_in(folder.path()), 0);
}

#[test]
fn with_keep_going_the_others_outlive_a_failure() {
    let folder = folder();
    let script = "[ $RANK = 0 ] || exit 7; read line; echo survived";
    let mut command = run(folder.path(), "-n 2 --keep-going", script);
    command.stdin(Stdio::piped()).stderr(Stdio::piped());
    let (mut launcher, mut lines) = start(command);
    let warning = BufReader::new(launcher.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(warning.starts_with("warning: rank 1"), "{warning}");
    assert_eq!(launcher.wait().unwrap().code(), Some(7));
    assert_eq!(lines.next().unwrap().unwrap(), "survived");
}

#[test]
fn an_inherited_ignored_sigchld_does_no_harm() {
    let (folder, mut command) = (folder(), Command::new("env"));
    command.args([
        "--ignore-signal=CHLD",
        env!("CARGO_BIN_EXE_ringshard"),
        "run",
        "-n",
        "1",
        "sh",
        "-c",
        "exit 7",
    ]);
    assert_eq!(outcome(command.env("RINGSHARD_DIR", folder.path())).0, 7);
}
