//! The workloads of Mesos's benchmark of resource arithmetic, for ringshard and for the naive list.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ringshard::resources::Resources;

use super::naive::Naive;

pub trait Arithmetic: Clone + Default {
    fn read(text: &str) -> Self;
    fn plus(&mut self, other: &Self);
    fn minus(&mut self, other: &Self);
    fn has(&self, other: &Self) -> bool;
}

impl Arithmetic for Resources {
    fn read(text: &str) -> Self {
        text.parse().expect("the workloads are valid")
    }

    fn plus(&mut self, other: &Self) {
        *self += other;
    }

    fn minus(&mut self, other: &Self) {
        *self -= other;
    }

    fn has(&self, other: &Self) -> bool {
        self.contains(other)
    }
}

impl Arithmetic for Naive {
    fn read(text: &str) -> Self {
        Self::parse(text)
    }

    fn plus(&mut self, other: &Self) {
        self.add(other);
    }

    fn minus(&mut self, other: &Self) {
        self.subtract(other);
    }

    fn has(&self, other: &Self) -> bool {
        self.contains(other)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Add,
    Subtract,
    Contains,
    Parse,
}

pub struct Workload {
    pub name: String,
    operation: Operation,
    /// Whether it is `total = total + r`, which copies, and not `total += r`.
    copies: bool,
    /// The first total, as some times a text, and `r`.
    total: (usize, String),
    operand: String,
    pub repeats: usize,
    /// Whether `scale` makes it larger.
    pub scales: bool,
}

fn ports(count: usize, step: usize, first: usize, width: usize) -> String {
    format!(
        "ports:[{}]",
        Vec::from_iter((0..count).map(|n| format!("{}-{}", first + step * n, first + step * n + width - 1)))
            .join(",")
    )
}

/// Mesos's sizes, times `scale` where a workload has one.
pub fn workloads(scale: usize) -> Vec<Workload> {
    let scalars = ["cpus:1", "gpus:1", "mem:128", "disk:256"];
    let reserve = |n| {
        scalars
            .map(|entry| entry.replace(':', &format!("(role{n}, principal{n}, {{key{n}: value{n}}}):")))
            .join(";")
    };
    let ranges = ports(333 * scale, 3, 1, 2);
    let mut all = Vec::new();
    for (name, operand, repeats, scales) in [
        ("scalars", scalars.join(";"), 50_000, false),
        ("reservations", Vec::from_iter((0..1000 * scale).map(reserve)).join(";"), 10, true),
        ("ranges", ranges.clone(), 1000, true),
        ("shared", "cpus:1;mem:128;disk(test)[id:path]<SHARED>:256".into(), 50_000, false),
    ] {
        for (suffix, operation, copies) in [
            ("add-assign", Operation::Add, false),
            ("sub-assign", Operation::Subtract, false),
            ("add", Operation::Add, true),
            ("sub", Operation::Subtract, true),
        ] {
            let total = (if operation == Operation::Add { 0 } else { repeats }, operand.clone());
            all.push(Workload {
                name: format!("{name}-{suffix}"),
                operation,
                copies,
                total,
                operand: operand.clone(),
                repeats,
                scales,
            });
        }
    }
    let (fragments, whole) = (ports(8000 * scale, 2, 1, 1), ports(1, 0, 1, 16_000 * scale));
    let many = Vec::from_iter((0..100 * scale).map(|n| format!("resource{n}:{n}.5"))).join(";");
    for (name, operation, total, operand, repeats) in [
        // The gaps between the ranges, so that the total stays full.
        ("ranges-sub-full", Operation::Subtract, ranges, ports(333 * scale, 3, 3, 1), 100),
        ("contains-fragments", Operation::Contains, whole.clone(), fragments.clone(), 100),
        ("contains-whole", Operation::Contains, fragments, whole, 2),
        ("parse", Operation::Parse, String::new(), many, 200),
    ] {
        all.push(Workload {
            name: name.into(),
            operation,
            copies: false,
            total: (1, total),
            operand,
            repeats,
            scales: true,
        });
    }
    all
}

impl Workload {
    /// The first total, and the operand. They are read apart, so that they share nothing.
    pub fn prepare<R: Arithmetic>(&self) -> (R, R) {
        let (mut total, term) = (R::default(), R::read(&self.total.1));
        (0..self.total.0).for_each(|_| total.plus(&term));
        (total, R::read(&self.operand))
    }

    /// Returns the time for all the repeats, the last total, and the last answer of `contains`.
    pub fn run<R: Arithmetic>(&self, (total, operand): &(R, R)) -> (Duration, R, bool) {
        let (mut total, mut answer, started) = (total.clone(), false, Instant::now());
        for _ in 0..self.repeats {
            if self.copies {
                total = black_box(&total).clone();
            }
            match self.operation {
                Operation::Add => total.plus(black_box(operand)),
                Operation::Subtract => total.minus(black_box(operand)),
                Operation::Contains => answer = black_box(total.has(black_box(operand))),
                Operation::Parse => total = R::read(black_box(&self.operand)),
            }
        }
        (started.elapsed(), total, answer)
    }
}
