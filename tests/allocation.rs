//! Sending and receiving allocate nothing, once each handle has had its first message.

#![allow(unsafe_code, reason = "a counting allocator")]

mod common;
mod kinds;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::thread;
use std::time::Duration;

use kinds::{KINDS, Kind, Rx};
use ringshard::Error;
use ringshard::group::{Group, Reduction};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work, and the count itself needs no allocation.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// This thread's allocations in all rounds but the first.
fn allocations(rounds: usize, mut round: impl FnMut(usize)) -> u64 {
    round(0);
    let before = ALLOCATIONS.get();
    (1..rounds).for_each(round);
    ALLOCATIONS.get() - before
}

/// Outlasts the interval between probes.
fn pause_now_and_then(round: usize) {
    if round % 500 == 499 {
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn the_allocator_counts() {
    assert_eq!(allocations(3, |round| drop(black_box(Box::new(round)))), 2);
}

#[test]
fn copies_claims_and_kept_messages_allocate_nothing() {
    for kind in KINDS {
        let folder = common::folder();
        let (mut receiver, mut sender) =
            (kind.receiver(folder.path()).unwrap(), kind.sender(folder.path()).unwrap());
        let count = allocations(1000, |round| {
            sender.try_send(&[1; 700][..round % 700]).unwrap();
            sender.with(|sender| sender.claim_slice::<[u8]>(40).map(|claim| claim.commit())).unwrap();
            let held = receiver.try_keep().unwrap();
            assert_eq!((held.len(), receiver.try_read(<[u8]>::len).unwrap()), (round % 700, 40));
            held.release();
            assert!(matches!(receiver.try_read(|_| ()), Err(Error::Empty)));
            pause_now_and_then(round);
        });
        assert_eq!(count, 0, "{kind:?}");
    }
}

#[test]
fn full_rings_gaps_and_armed_descriptors_allocate_nothing() {
    for kind in KINDS {
        let folder = common::folder();
        let (mut receiver, mut sender) =
            (kind.receiver(folder.path()).unwrap(), kind.sender(folder.path()).unwrap());
        receiver.selectable().pollable().unwrap();
        sender.with(|sender| sender.pollable().map(drop)).unwrap();
        // The first knock at a doorbell opens it.
        assert!(!receiver.selectable().is_ready());
        let count = allocations(50, |_| {
            let refused = (0..100).filter(|_| sender.try_send(&[1; 100]).is_err()).count();
            assert_eq!(refused == 0, kind == Kind::Lossy);
            while receiver.try_read(|_| ()).is_ok() {}
        });
        assert_eq!((count, receiver.missed() > 0), (0, kind == Kind::Lossy), "{kind:?}");
    }
}

#[test]
fn waiting_for_messages_and_for_room_allocates_nothing() {
    for kind in KINDS.into_iter().filter(|&kind| kind != Kind::Lossy) {
        let folder = common::folder();
        let (mut receiver, mut sender) =
            (kind.receiver(folder.path()).unwrap(), kind.sender(folder.path()).unwrap());
        thread::scope(|scope| {
            let sending = scope.spawn(|| {
                allocations(1000, |round| {
                    pause_now_and_then(round + 250);
                    sender.with(|sender| sender.send_timeout(&7_u64, common::DEADLINE)).unwrap();
                })
            });
            let count = allocations(1000, |round| {
                pause_now_and_then(round);
                match &mut receiver {
                    Rx::Receiver(receiver) => assert_eq!(receiver.recv_batch(1, |_: &u64| {}).unwrap(), 1),
                    Rx::Work(receiver) => receiver.recv::<u64>().unwrap().ack(),
                    Rx::Server(server) => assert_eq!(*server.recv::<u64>().unwrap().0, 7),
                }
            });
            assert_eq!((count, sending.join().unwrap()), (0, 0), "{kind:?}");
        });
    }
}

#[test]
fn giving_a_task_back_allocates_nothing() {
    let folder = common::folder();
    let mut receiver = Kind::Work.receiver(folder.path()).unwrap();
    Kind::Work.sender(folder.path()).unwrap().try_send(b"task").unwrap();
    assert_eq!(allocations(100, |_| drop(receiver.try_keep().unwrap())), 0);
}

#[test]
fn calls_and_replies_allocate_nothing() {
    let folder = common::folder();
    let service = kinds::service(folder.path());
    let (mut server, mut client) = (service.server().unwrap(), service.client().unwrap());
    let serving = thread::spawn(move || {
        allocations(1000, |_| {
            let (number, replier) = server.recv::<u64>().unwrap();
            replier.send(&(*number + 1)).unwrap();
        })
    });
    let count = allocations(1000, |_| assert_eq!(*client.call::<u64, u64>(&1).unwrap(), 2));
    assert_eq!((count, serving.join().unwrap()), (0, 0));
}

#[test]
fn collectives_allocate_nothing() {
    let folder = common::folder();
    let rank = || {
        let mut group = Group::named("g").dir(folder.path()).timeout(common::DEADLINE).join(3).unwrap();
        let (mut ordinary, mut lent) = (vec![0_f32; 40_000], group.alloc::<f32>(4000).unwrap());
        let count = allocations(60, |round| {
            for data in [&mut [0.0; 2][..], &mut ordinary, &mut lent] {
                group.all_reduce(data, Reduction::Sum).unwrap();
                group.broadcast(round % 3, data).unwrap();
            }
            if group.rank() == 0 {
                pause_now_and_then(round * 20 + 19);
            }
            group.barrier().unwrap();
        });
        assert_eq!(count, 0);
    };
    thread::scope(|scope| drop([(); 3].map(|()| scope.spawn(rank))));
}

#[test]
fn adding_and_subtracting_scalars_that_are_present_allocates_nothing() {
    let [mut total, some]: [ringshard::resources::Resources; 2] =
        ["cpus:2;cpus(a):1;mem:64", "cpus:1;mem:8"].map(|text| text.parse().unwrap());
    let round = |_| {
        total += &some;
        total -= &some;
    };
    assert_eq!(allocations(100, round), 0);
}
