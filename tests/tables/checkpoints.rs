//! Saving while workers push, resuming, and savers that die.

use std::io::Read;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{TryRecvError, channel};
use std::{fs, thread};

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use ringshard::Error;
use ringshard::inspect::Inspector;
use ringshard::shard::{Bags, Init, Optimizer, Table, TableSpec, Update};
use safetensors::SafeTensors;

use crate::command::Running;
use crate::common::{Process, files_in, say, wait_until};
use crate::fixture::{Site, connect, contents, gradients, seeded, serve, signal};

fn weights(checkpoint: &[u8]) -> Vec<f32> {
    let tensor = SafeTensors::deserialize(checkpoint).unwrap().tensor("weight").unwrap();
    tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

#[test]
fn a_checkpoint_has_every_push_that_returned_and_none_in_part() {
    const CELLS: usize = 3000 * 67;
    let (site, returned) = (&Site::new(), &AtomicUsize::new(0));
    let table = site.table().shards(3).create(3000, 67).unwrap();
    let _shards = serve(&table);
    thread::scope(|scope| {
        let _running = [(); 2].map(|()| {
            let (running, stop) = channel::<()>();
            scope.spawn(move || {
                let (mut worker, ones) = (connect(&site.table().open().unwrap()), vec![1.0; CELLS]);
                while stop.try_recv() == Err(TryRecvError::Empty) {
                    worker.push_dense(Update::Add, 0, &ones).unwrap();
                    returned.fetch_add(1, Release);
                }
            });
            running
        });
        for _ in 0..15 {
            let earlier = returned.load(Acquire);
            wait_until("the workers get on", || returned.load(Acquire) > earlier);
            let least = returned.load(Acquire) as f32;
            let saved = weights(&site.checkpoint(&table));
            assert!(saved == vec![saved[0]; CELLS], "a push is in it in part");
            assert!(saved[0] >= least, "it has {} pushes of {least}", saved[0]);
        }
    });
}

#[test]
fn a_run_resumes_in_other_shards_to_the_same_bytes() {
    let mut random = seeded();
    let pushes = [(); 12].map(|()| gradients(&mut random, 30, 100, 13));
    let train = |table: &Table, pushes: &[(Vec<u32>, Vec<f32>)]| {
        let (shards, mut worker) = (serve(table), connect(table));
        pushes.iter().for_each(|(ids, values)| worker.push(Update::Gradient, ids, values).unwrap());
        worker.set_learning_rate(0.1 / pushes.len() as f64).unwrap();
        shards.stop().unwrap();
    };
    let kinds =
        [Optimizer::sgd, Optimizer::adagrad, Optimizer::row_adagrad, Optimizer::adam].map(|of| of(0.1));
    for optimizer in kinds.into_iter().chain([Optimizer::sgd(0.1).momentum(0.9).weight_decay(0.01)]) {
        let (first, second) = (Site::new(), Site::new());
        let builder = first.table().shards(2).optimizer(optimizer).init(Init::Constant(1.0));
        let table = builder.create(100, 13).unwrap();
        train(&table, &pushes[..7]);
        assert_eq!(weights(&first.checkpoint(&table)), contents(&table));
        let resumed = second.table().shards(3).load(first.file("saved")).unwrap();
        assert!(matches!(first.table().load(first.file("saved")), Err(Error::Mismatch { .. })));
        train(&table, &pushes[7..]);
        train(&resumed, &pushes[7..]);
        assert!(first.checkpoint(&table) == second.checkpoint(&resumed), "{optimizer}");
    }
}

#[test]
fn a_saver_that_dies_leaves_the_old_file_whole_and_the_workers_running() {
    let site = Site::new();
    let table = site.table().create(1000, 64).unwrap();
    let (_shards, mut worker, old) = (serve(&table), connect(&table), site.checkpoint(&table));
    let mut push = || worker.push(Update::Add, &[0], &[1.0; 64]).unwrap();

    // While it waits for the shard. Its slot follows the supervisor's.
    let stopped = site.stop_shard(0);
    push();
    let saver = Running::start(site.ringshard("save t saved"));
    assert_eq!(site.pid(2), saver.pid());
    drop((saver, stopped));
    push();

    // While it writes: the limit on a file's size stops it there.
    let script = r#"ulimit -c 0; ulimit -f 64; exec "$0" save t saved"#;
    let status = site.command("sh").args(["-c", script, env!("CARGO_BIN_EXE_ringshard")]).status().unwrap();
    assert_eq!(status.code(), Some(1));
    push();

    assert!(fs::read(site.file("saved")).unwrap() == old);
    assert_eq!(files_in(&site.file("")), 1);
    assert_eq!(weights(&site.checkpoint(&table))[..64], [3.0; 64]);
}

#[test]
fn a_saver_that_stalls_holds_up_nobody_and_still_has_one_cut() {
    let (site, spec) = (Site::new(), TableSpec::keyed(20_000, 32).evict(true));
    let table = site.table().shards(2).optimizer(Optimizer::adam(0.1)).create_from(&[spec]).unwrap();
    let (_shards, mut worker) = (serve(&table), connect(&table));
    let mut push = |first: u64| {
        let (keys, values) = (Vec::from_iter(first..first + 15_000), vec![first as f32; 15_000 * 32]);
        worker
            .push_pooled(Update::Gradient, &[(Bags::new(&keys), &values)])
            .and_then(|()| worker.flush())
            .unwrap();
    };
    push(1);
    let (files, wanted) = (files_in(site.dir().as_ref()), site.checkpoint(&table));

    // The saver writes to a pipe, and so gets no further than its reader lets it.
    nix::unistd::mkfifo(&site.file("pipe"), Mode::S_IRWXU).unwrap();
    let _saver = Running::start(site.ringshard("save t pipe"));
    let (mut pipe, mut saved) = (fs::File::open(site.file("pipe")).unwrap(), Vec::new());
    for round in 0..4 {
        (&mut pipe).take(1 + round * wanted.len() as u64 / 8).read_to_end(&mut saved).unwrap();
        push(2 + 6000 * round);
        site.kill_shard(round as usize % 2);
        push(3);
    }
    pipe.read_to_end(&mut saved).unwrap();
    assert!(saved == wanted);
    wait_until("the undo logs are gone", || files_in(site.dir().as_ref()) == files);
}

/// Makes one push that is longer than its lane.
pub fn pusher(args: &[String]) {
    let mut worker = connect(&Table::named("t").dir(&args[0]).open().unwrap());
    say("ready");
    worker.push_dense(Update::Add, 0, &vec![1.0; 20_000 * 64]).unwrap();
}

#[test]
fn a_worker_that_is_stopped_in_a_push_delays_only_the_save_and_is_named() {
    let site = Site::new();
    let table = site.table().create(20_001, 64).unwrap();
    let (_shards, mut worker) = (serve(&table), connect(&table));
    let (shard, stuck) = (site.stop_shard(0), Process::spawn(pusher, &[site.dir()]));
    stuck.expect("ready");
    let inspector = Inspector::open(site.segment()).unwrap();
    let workers = || inspector.snapshot().unwrap().table.unwrap().served.unwrap().workers;
    wait_until("it is in its push", || workers().iter().any(|one| one.is_pushing && one.lag_bytes > 0));
    stuck.stop();
    drop(shard);

    let _saver = Running::start(site.ringshard("save t saved"));
    site.pid(2);
    let doctor = String::from_utf8(site.ringshard("doctor t").output().unwrap().stdout).unwrap();
    assert!(
        doctor.contains(&format!("pid {}", site.pid(4))) && doctor.contains("middle of a push"),
        "{doctor}"
    );
    for _ in 0..100 {
        worker.push(Update::Add, &[20_000], &[1.0; 64]).and_then(|()| worker.flush()).unwrap();
    }
    assert!(!site.file("saved").exists());
    signal(site.pid(4), Signal::SIGCONT);
    wait_until("the save ends", || site.file("saved").exists());
    let saved = weights(&fs::read(site.file("saved")).unwrap());
    assert!(saved[..20_000 * 64].iter().all(|value| *value == 1.0) && saved[20_000 * 64] == 100.0);
}
