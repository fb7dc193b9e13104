//! Saving while workers push, resuming, and savers that die.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{TryRecvError, channel};
use std::{fs, thread};

use ringshard::Error;
use ringshard::shard::{Init, Optimizer, Table, Update};
use safetensors::SafeTensors;

use crate::command::Running;
use crate::common::{files_in, wait_until};
use crate::fixture::{Site, connect, contents, gradients, seeded, serve};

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

    // While it writes: the limit on a file's size kills it there.
    let script = r#"ulimit -c 0; ulimit -f 64; exec "$0" save t saved"#;
    let status = site.command("sh").args(["-c", script, env!("CARGO_BIN_EXE_ringshard")]).status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGXFSZ));
    push();

    assert!(fs::read(site.file("saved")).unwrap() == old);
    assert_eq!(files_in(&site.file("")), 1);
    assert_eq!(weights(&site.checkpoint(&table))[..64], [3.0; 64]);
}
