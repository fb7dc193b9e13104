//! Mesos's workloads of resource arithmetic. `naive` is a list with linear search, which is Mesos's method.

#[path = "../tools/ringshard/bench/naive.rs"]
mod naive;
#[path = "../tools/ringshard/bench/workloads.rs"]
mod workloads;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringshard::resources::Resources;
use workloads::{Arithmetic, Workload, workloads};

fn measure<R: Arithmetic>(criterion: &mut Criterion, contestant: &str, workload: &Workload) {
    let (mut group, prepared) = (criterion.benchmark_group(&workload.name), workload.prepare::<R>());
    group.sample_size(10).throughput(Throughput::Elements(workload.repeats as u64));
    group.bench_function(contestant, |bencher| {
        bencher.iter_custom(|runs| (0..runs).map(|_| workload.run(&prepared).0).sum())
    });
}

fn arithmetic(criterion: &mut Criterion) {
    for (usual, large) in workloads(1).iter().zip(&workloads(10)) {
        measure::<Resources>(criterion, "ringshard", usual);
        measure::<naive::Naive>(criterion, "naive", usual);
        if usual.scales {
            measure::<Resources>(criterion, "ringshard at ten times the size", large);
        }
    }
}

criterion_group!(benches, arithmetic);
criterion_main!(benches);
