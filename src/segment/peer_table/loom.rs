//! Peers that come, go and die while others watch. A word stands in for each slot's file lock.

use std::convert::Infallible;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::thread;

use super::{PeerTable, Since, View};
use crate::segment::layout::{Identity, SLOT_BYTES, State, Status};
use crate::sys::model::{check_without_fences as check, region};

impl PeerTable {
    pub fn for_model(slots: usize) -> Self {
        Self::new(&region(16), region(slots * SLOT_BYTES))
    }

    /// Every word of the identity holds `pid`.
    pub fn attach_in_model(&self, slot: usize, pid: u8) -> State {
        self.replace_dead(slot);
        self.attach(slot, &Identity { pid: pid.into(), role: 0, pid_namespace: pid.into(), name: [pid; 16] })
    }

    fn close(&self, slot: usize, state: State) {
        self.change(slot, state, state.with(Status::Closed));
    }
}

fn pid_of(identity: Identity) -> u8 {
    let pid = identity.pid as u8;
    assert_eq!((identity.pid_namespace, identity.name), (pid.into(), [pid; 16]), "the identity is torn");
    pid
}

fn race(first: impl FnOnce() + Send + 'static, second: impl FnOnce() + Send + 'static) {
    [thread::spawn(first), thread::spawn(second)].into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn whoever_sees_a_peer_attached_sees_who_it_is() {
    check(2, || {
        let table = PeerTable::for_model(1);
        let watched = table.clone();
        race(
            move || _ = table.attach_in_model(0, 1),
            move || assert!(!watched.state(0).is_present() || pid_of(watched.identity(0)) == 1),
        );
    });
}

#[test]
fn a_view_that_is_not_stale_has_missed_nobody() {
    check(3, || {
        let table = PeerTable::for_model(1);
        let mut view = View::new(&table, 0..1, Since::Now);
        let watching = thread::spawn(move || {
            view.refresh();
            view
        });
        thread::spawn(move || table.attach_in_model(0, 1)).join().unwrap();
        let mut view = watching.join().unwrap();
        view.refresh();
        assert_eq!(view.present(), 1);
    });
}

#[test]
fn what_a_peer_did_comes_before_the_news_that_it_closed() {
    check(3, || {
        let (table, message) = (PeerTable::for_model(1), region(8).word(0));
        let state = table.attach_in_model(0, 1);
        let (watched, received) = (table.clone(), message.clone());
        race(
            move || {
                message.store(1, Relaxed);
                table.close(0, state);
            },
            move || assert!(watched.state(0).is_present() || received.load(Relaxed) == 1),
        );
    });
}

#[test]
fn a_channel_is_never_deserted_while_one_peer_relieves_another() {
    check(3, || {
        let table = PeerTable::for_model(2);
        let old = table.attach_in_model(1, 1);
        let mut view = View::new(&table, 0..2, Since::Now);
        race(
            move || {
                table.attach_in_model(0, 2);
                table.close(1, old);
            },
            move || {
                view.scan();
                assert!(!view.is_deserted());
            },
        );
    });
}

#[test]
fn a_peer_that_closes_and_its_successor_are_never_taken_for_dead() {
    check(3, || {
        let (table, is_free) = (PeerTable::for_model(1), region(8).word(0));
        let state = table.attach_in_model(0, 1);
        let (probed, lock, after) = (table.clone(), is_free.clone(), table.clone());
        race(
            move || {
                table.close(0, state);
                is_free.store(1, Release);
                is_free.store(0, Release);
                table.attach_in_model(0, 2);
            },
            // The kernel gives the lock's newest state, which in loom only a read-modify-write sees.
            move || probed.probe(&(0..1), |_| Ok::<_, Infallible>(lock.fetch_add(0, Acquire) == 0)).unwrap(),
        );
        assert_eq!((after.state(0).deaths(), after.state(0).status()), (0, Status::Attached));
    });
}

#[test]
fn a_death_is_counted_once_and_named_rightly_while_a_successor_attaches() {
    check(2, || {
        let table = PeerTable::for_model(1);
        table.attach_in_model(0, 1);
        let (probed, after) = (table.clone(), table.clone());
        let mut view = View::new(&table, 0..1, Since::Now);
        race(
            move || _ = table.attach_in_model(0, 2),
            move || {
                // The lock is free only while the dead peer's generation stands.
                probed.probe(&(0..1), |_| Ok::<_, Infallible>(probed.state(0).generation() != 1)).unwrap();
                view.scan();
                if let Some(slot) = view.take_death() {
                    assert_eq!(pid_of(probed.dead_identity(slot)), 1);
                }
            },
        );
        assert_eq!((after.state(0).deaths(), after.state(0).generation()), (1, 2));
    });
}
