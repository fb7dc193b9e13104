//! What is measured, and which processes it takes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Queue,
    Broadcast,
    WorkQueue,
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Wait {
    /// Never give up the core
    Spin,
    /// The default waiting
    Sleep,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measure {
    /// Round trips, back to back unless `rate` says how many are due each second.
    RoundTrip {
        rate: Option<f64>,
    },
    /// From when a message was due until it is received.
    OneWay {
        rate: f64,
    },
    Throughput,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub transport: String,
    pub measure: Measure,
    pub size: usize,
    pub wait: Wait,
    pub kind: Kind,
    /// Where latency is measured, all but one are attached and idle.
    pub senders: usize,
    pub receivers: usize,
    pub capacity: Option<usize>,
    pub warm_up: Duration,
    pub duration: Duration,
}

/// One process's part in a case.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Sender(usize),
    Receiver(usize),
}

pub fn word(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("none is hidden").get_name().to_owned()
}

impl Case {
    pub fn new(transport: &str, measure: Measure, size: usize, wait: Wait, duration: Duration) -> Self {
        let (transport, warm_up) = (transport.to_owned(), duration / 5);
        Self {
            transport,
            measure,
            size,
            wait,
            kind: Kind::Queue,
            senders: 1,
            receivers: 1,
            capacity: None,
            warm_up,
            duration,
        }
    }

    pub fn parts(&self) -> Vec<Part> {
        let senders = if self.measure == Measure::Throughput { self.senders } else { 1 };
        (0..senders).map(Part::Sender).chain((0..self.receivers).map(Part::Receiver)).collect()
    }

    /// Whether messages come back to, or go back from, this part.
    pub fn echoes(&self, part: Part) -> bool {
        let only_listens = self.kind == Kind::Broadcast && matches!(part, Part::Receiver(1..));
        matches!(self.measure, Measure::RoundTrip { .. }) && !only_listens
    }

    /// Such as `ringshard work-queue 4:2`.
    pub fn contestant(&self) -> String {
        let mut name = self.transport.clone();
        if self.kind != Kind::Queue {
            name += &format!(" {}", word(self.kind));
        }
        if (self.senders, self.receivers) != (1, 1) {
            name += &format!(" {}:{}", self.senders, self.receivers);
        }
        name
    }
}
