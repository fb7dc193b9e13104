//! Comparing what was sent with what was received.

use crate::common::ends::Kind;
use crate::common::journal::Journal;
use crate::records::*;

#[derive(Debug, Default)]
pub struct Tally {
    pub kills: u64,
    pub stops: u64,
    pub deliveries: u64,
    /// Deliveries that came again after a kill, as promised.
    pub redeliveries: u64,
    pub lost: u64,
    pub torn: u64,
    pub duplicated: u64,
    pub disordered: u64,
    pub hung: u64,
}

impl Tally {
    pub fn faults(&self) -> u64 {
        self.lost + self.torn + self.duplicated + self.disordered + self.hung
    }

    /// Each receiver must see an unbroken run up to the end, but for what it was told it missed.
    pub fn check_broadcast(&mut self, sent: &[u64], receivers: &[Journal]) {
        let starts: Vec<u64> = (0..=sent.len()).map(|sender| sent[..sender].iter().sum()).collect();
        let index = |delivery: &Delivery| starts[delivery.sender] + delivery.sequence;
        for journal in receivers {
            for (before, after) in journal.deliveries().zip(journal.deliveries().skip(1)) {
                let due = index(&before) + 1 + after.count - before.count;
                // Each killed sender may have committed one more message than anyone knows of.
                let unknown = after.sender.saturating_sub(before.sender) as u64;
                self.lost += index(&after).saturating_sub(due);
                self.duplicated += due.saturating_sub(index(&after) + unknown);
            }
            if journal.get(FINISHED) == 1 {
                self.lost +=
                    journal.deliveries().last().map_or(1, |last| starts[sent.len()] - 1 - index(&last));
            }
        }
    }

    /// Each message must arrive, and may come again only if it was not released.
    pub fn check_queue(&mut self, kind: Kind, sent: &[u64], receivers: &[Journal]) {
        let mut all: Vec<Delivery> = receivers.iter().flat_map(Journal::deliveries).collect();
        if kind != Kind::WorkQueue {
            let mut latest = vec![0; sent.len()];
            for Delivery { sender, sequence, .. } in &all {
                self.disordered += u64::from(std::mem::replace(&mut latest[*sender], *sequence) > *sequence);
            }
        }
        all.sort_by_key(|delivery| (delivery.sender, delivery.sequence, delivery.count));
        self.lost += sent.iter().sum::<u64>();
        for history in all.chunk_by(|a, b| (a.sender, a.sequence) == (b.sender, b.sequence)) {
            self.lost -= u64::from(history[history.len() - 1].fate != GIVEN_BACK);
            for pair in history.windows(2) {
                let is_shared = kind == Kind::WorkQueue && pair[0].count == pair[1].count;
                self.duplicated += u64::from(pair[0].fate == RELEASED || is_shared);
                self.redeliveries += u64::from(pair[0].fate == 0);
            }
        }
    }
}
