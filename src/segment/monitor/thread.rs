//! One monitor: a thread, its robust list, and the segments that it serves.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::watched::{FileId, Member, Round, Watched};
use crate::segment::Segment;
use crate::segment::layout::{slot, slot_offset};
use crate::sys::PerProcess;
use crate::sys::robust::{self, RobustList};
use crate::sys::sync::{AtomicU64, futex_wake};
use crate::sys::thread::{self, Futex, MAX_FUTEXES};

pub(crate) const MONITOR_THREAD: &str = "ringshard-watch";

/// Each segment needs a futex for its count of changes, and two or more for life words. One is the monitor's own.
const MAX_SEGMENTS: usize = (MAX_FUTEXES - 1) / 3;
/// The most processes that one watches in a segment.
const MAX_WATCHED: usize = 16;
/// The time between a process's ticks. Each of its monitors takes its turn.
const TICK: Duration = Duration::from_secs(1);
/// How often the words are read where the kernel cannot wait for them.
const FALLBACK_INTERVAL: Duration = Duration::from_millis(16);
const WITHOUT_SEGMENTS: Duration = Duration::from_secs(3600);

/// How many of this process's monitors have segments. It only spaces out the ticks.
static BUSY_MONITORS: PerProcess<AtomicUsize> = PerProcess::new();

#[derive(Default)]
pub(super) struct Monitor {
    /// Goes up, under the lock, when the thread has something new to do.
    commands: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    segments: Vec<Watched>,
    /// Nothing if the thread could not be started, or has been stopped.
    running: Option<Running>,
}

#[cfg_attr(not(feature = "binding"), allow(dead_code, reason = "only Python stops a monitor"))]
struct Running {
    list: RobustList,
    thread: JoinHandle<()>,
    proc_path: PathBuf,
}

impl Running {
    /// If this fails the word stays zero, and the other peers probe.
    fn own(&mut self, member: &Member) {
        let _ = self.list.own(member.key, &member.segment.file, slot_offset(member.slot) + slot::LIFE);
    }
}

impl Monitor {
    /// How many more segments it would have with one more peer of `file`, if it has room.
    pub fn cost_of(&self, file: FileId) -> Option<usize> {
        let segments = &self.state.lock().segments;
        let cost = usize::from(segments.iter().all(|watched| watched.file != file));
        let members: usize = segments.iter().map(|watched| watched.members.len()).sum();
        (segments.len() + cost <= MAX_SEGMENTS && members < robust::MAX_WORDS).then_some(cost)
    }

    pub fn add(self: &Arc<Self>, key: u64, file: FileId, segment: &Arc<Segment>, slot: usize) {
        let state = &mut *self.state.lock();
        self.start(state);
        let member = Member { key, segment: segment.clone(), slot };
        if let Some(running) = &mut state.running {
            running.own(&member);
        }
        if state.segments.is_empty() {
            let _ = BUSY_MONITORS.get().map(|busy| busy.fetch_add(1, Relaxed));
        }
        match state.segments.iter_mut().find(|watched| watched.file == file) {
            Some(watched) => watched.members.push(member),
            None => {
                state.segments.push(Watched::new(file, member));
                self.command();
            }
        }
    }

    pub fn remove(&self, key: u64) {
        let state = &mut *self.state.lock();
        if let Some(running) = &mut state.running {
            running.list.disown(key);
        }
        state.segments.iter_mut().for_each(|watched| watched.remove(key));
        state.segments.retain(|watched| !watched.members.is_empty());
        if state.segments.is_empty() {
            let _ = BUSY_MONITORS.get().map(|busy| busy.fetch_sub(1, Relaxed));
        }
    }

    pub fn resume(self: &Arc<Self>) {
        let state = &mut *self.state.lock();
        if !state.segments.is_empty() {
            self.start(state);
        }
    }

    /// Starts the thread unless it runs, and gives it the words of the peers that were there before.
    fn start(self: &Arc<Self>, state: &mut State) {
        if state.running.is_some() {
            return;
        }
        let (monitor, (report, reported)) = (self.clone(), mpsc::sync_channel(1));
        let main = move || {
            let Ok(list) = RobustList::for_this_thread() else { return };
            let value = list.value();
            if report.send((list, thread::proc_path())).is_ok() {
                monitor.run(value);
            }
        };
        let Ok(thread) = thread::spawn_without_signals(MONITOR_THREAD, main) else { return };
        let Ok((list, proc_path)) = reported.recv() else { return };
        let running = state.running.insert(Running { list, thread, proc_path });
        for watched in &state.segments {
            watched.members.iter().for_each(|member| running.own(member));
            watched.announce();
        }
    }

    /// Returns once the kernel no longer counts the thread.
    #[cfg(feature = "binding")]
    pub fn stop(&self) {
        let mut state = self.state.lock();
        let Some(Running { list, thread, proc_path }) = state.running.take() else { return };
        drop(list);
        for watched in &state.segments {
            watched.end_leases();
            watched.announce();
        }
        self.command();
        drop(state);
        let _ = thread.join();
        let has_gone = || Ok((!proc_path.exists()).then_some(()));
        let _ = crate::wait::retry(crate::wait::Deadline::After(TICK), has_gone);
    }

    fn command(&self) {
        self.commands.fetch_add(1, Relaxed);
        futex_wake(&self.commands);
    }

    /// `own_word` is what this thread's life words say.
    fn run(&self, own_word: u32) {
        let mut futexes = Vec::with_capacity(MAX_FUTEXES);

        let mut tick_at = None;
        let period = || TICK * BUSY_MONITORS.get().map_or(1, |busy| busy.load(Relaxed).max(1)) as u32;
        loop {
            let mut state = self.state.lock();
            if state.running.as_ref().is_none_or(|running| running.list.value() != own_word) {
                return;
            }
            let now = Instant::now();
            let is_tick = tick_at.take_if(|at| now >= *at).is_some();
            // Monitors that start one after another so have their ticks spread evenly.
            let next_tick = *tick_at.get_or_insert_with(|| now + period());
            futexes.clear();
            futexes.push(Futex::new(&self.commands, self.commands.load(Relaxed) as u32));
            let most_watched = MAX_WATCHED.min((MAX_FUTEXES - 1) / state.segments.len().max(1) - 1);
            let mut round = Round {
                now,
                is_tick,
                next_tick,
                own_word,
                most_watched,
                futexes: &mut futexes,
                wake_at: next_tick,
            };
            state.segments.iter_mut().for_each(|watched| watched.review(&mut round));
            let timeout = if state.segments.is_empty() {
                WITHOUT_SEGMENTS
            } else {
                round.wake_at.saturating_duration_since(now)
            };
            drop(state);
            if !thread::wait_for_any(&futexes, timeout) {
                std::thread::sleep(timeout.min(FALLBACK_INTERVAL));
            }
        }
    }
}
