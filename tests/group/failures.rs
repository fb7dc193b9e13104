//! Ranks that die, stop, leave or disagree.

use std::thread;

use ringshard::group::{Deal, Group, Reduction};
use ringshard::{Error, Result};

use crate::common::{self, files_in};
use crate::fixture::{Odd, SMALL, assert_mentions, assert_usable, on_ranks};
use crate::puppet::{Puppet, all_call};

#[test]
fn g1_a_death_before_a_collective_is_reported_to_all() {
    let folder = common::folder();
    let [a, victim, c] = Puppet::group(folder.path());
    all_call(&[&a, &victim, &c], "sum", "all 6");
    let pid = victim.0.kill();
    for puppet in [&a, &c] {
        for call in ["barrier", "sum", "recv 1"] {
            assert_mentions(&puppet.call(call, "died 1"), &["rank 1", &format!("pid {pid}")]);
        }
    }
    all_call(&[&a, &c], "regroup", r#"lost ["1"], kept [0, 2], completed 1"#);
    all_call(&[&a, &c], "sum", "all 3");
    [a, c].into_iter().for_each(|puppet| puppet.0.finish());
    assert_eq!(files_in(folder.path()), 0);
}

#[test]
fn g1_a_death_during_a_collective_is_reported_to_all() {
    for call in ["sum", "lend", "alloc"] {
        let folder = common::folder();
        let [victim, early, late] = Puppet::group(folder.path());
        all_call(&[&victim, &early, &late], "alloc", "ok");
        victim.block_in(call);
        early.block_in(call);
        victim.0.kill();
        late.call(call, "died 0");
        early.expect("died 0");
        all_call(&[&early, &late], "regroup", r#"lost ["0"], kept [1, 2], completed 1"#);
        all_call(&[&early, &late], "lend", "all 3");
        [early, late].into_iter().for_each(|puppet| puppet.0.finish());
        assert_eq!(files_in(folder.path()), 0, "{call}");
    }
}

#[test]
fn g1_a_rank_that_has_done_its_part_is_missed_in_the_next_call() {
    let folder = common::folder();
    let [a, victim] = Puppet::group(folder.path());
    victim.block_in("barrier");
    victim.0.kill();
    a.call("barrier", "ok");
    a.call("barrier", "died 1");
}

#[test]
fn g1_a_death_wakes_senders_and_receivers() {
    let folder = common::folder();
    let [sender, receiver, victim] = Puppet::group(folder.path());
    sender.block_in("send 2");
    receiver.block_in("recv 2");
    victim.0.kill();
    sender.expect("died 2");
    receiver.expect("died 2");
}

#[test]
fn g2_every_rank_sees_both_sides_of_a_disagreement() {
    fn sum<T: ringshard::group::Number>(group: &mut Group, value: T, len: usize) -> Result<()> {
        group.all_reduce(&mut vec![value; len], Reduction::Sum)
    }
    type Side = (fn(&mut Group) -> Result<()>, &'static str);
    let usual: Side = (|group| sum(group, 0_f32, 4), "all_reduce (sum) of 4 f32");
    let pairs: [(Side, Side); 8] = [
        (usual, (|group| group.barrier(), "barrier")),
        (usual, (|group| sum(group, 0_f32, 50_000), "of 50000 f32")),
        (usual, (|group| sum(group, 0_f32, 0), "of 0 f32")),
        (usual, (|group| sum(group, 0_i32, 4), "of 4 i32")),
        (usual, (|group| group.all_reduce(&mut [0_f32; 4], Reduction::Max), "(max)")),
        (
            (|group| group.broadcast(0, &mut [0_u8]), "root 0"),
            (|group| group.broadcast(1, &mut [0_u8]), "root 1"),
        ),
        (
            (|group| group.alloc::<u8>(5).map(drop), "of 5 u8"),
            (|group| group.alloc::<u8>(6).map(drop), "of 6 u8"),
        ),
        (
            (|group| group.scatter::<Odd>(0, &[], &Deal::by_id()).map(drop), "Odd"),
            (|group| group.scatter::<u8>(0, &[], &Deal::by_id()).map(drop), "scatter of u8"),
        ),
    ];
    on_ranks(4, SMALL, |group| {
        for (most, one) in pairs {
            for dissenter in [0, 3] {
                let completed = group.completed();
                let outcome = if group.rank() == dissenter { one.0(group) } else { most.0(group) };
                let Err(Error::Mismatch { message: text, .. }) = outcome else {
                    panic!("{outcome:?} for {}", one.1)
                };
                assert_mentions(&text, &[most.1, one.1, &format!("rank {dissenter} called")]);
                assert_eq!(group.completed(), completed);
                assert_usable(group);
            }
        }
    });
}

#[test]
fn g3_ranks_that_share_a_core_get_through_barriers() {
    let folder = common::folder();
    let cores = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
    let mut one = nix::sched::CpuSet::new();
    one.set((0..).find(|core| cores.is_set(*core).unwrap()).unwrap()).unwrap();
    // The children inherit this thread's affinity.
    nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &one).unwrap();
    all_call(&Puppet::group::<4>(folder.path()).each_ref(), "barrier 10000", "ok");
}

#[test]
fn a_timeout_names_the_stopped_rank() {
    let folder = common::folder();
    let [impatient, idle, stopped] = Puppet::group(folder.path());
    stopped.0.stop();
    impatient.call("timeout 50", "ok");
    assert_mentions(
        &impatient.call("sum", "late 2"),
        &["all_reduce", "rank 1", "rank 2", "which is stopped"],
    );
    assert_mentions(&impatient.call("barrier", "failed"), &["regroup"]);
    assert_mentions(&impatient.call("regroup", "late 2"), &["regroup", "which is stopped"]);

    impatient.call("timeout 0", "ok");
    stopped.0.resume();
    all_call(&[&idle, &stopped], "sum", "left 0");
    all_call(&[&impatient, &idle, &stopped], "regroup", "lost [], kept [0, 1, 2], completed 0");
    all_call(&[&impatient, &idle, &stopped], "sum", "all 6");
}

#[test]
fn a_rank_that_closes_is_reported_as_having_left() {
    let folder = common::folder();
    let [a, leaver] = Puppet::group(folder.path());
    a.block_in("barrier");
    leaver.0.finish();
    a.expect("left 1");
    a.call("regroup", r#"lost ["1"], kept [0], completed 0"#);
}

#[test]
fn another_thread_cancels_a_wait() {
    on_ranks(2, SMALL, |group| {
        if group.rank() == 1 {
            let outcome = group.recv_vec::<u8>(0);
            return assert!(matches!(outcome, Err(Error::PeerLeft { .. })), "{outcome:?}");
        }
        let (canceller, task) = (group.canceller(), std::fs::read_link("/proc/thread-self").unwrap());
        let stat = std::path::Path::new("/proc").join(task).join("stat");
        thread::spawn(move || {
            common::wait_until("it sleeps", || std::fs::read_to_string(&stat).unwrap().contains(") S "));
            canceller.cancel();
        });
        assert!(matches!(group.barrier(), Err(Error::Cancelled)));
    });
}

#[test]
fn a_cancelled_rank_does_not_keep_the_others_waiting() {
    for call in ["barrier", "recv 1", "regroup"] {
        let folder = common::folder();
        let [cancelled, other] = Puppet::group(folder.path());
        other.block_in("barrier");
        cancelled.call("cancel", "ok");
        cancelled.call(call, "cancelled");
        other.expect("left 0");
    }
}

#[test]
fn a_second_death_during_a_regroup_leaves_the_survivors_agreed() {
    for has_called in [false, true] {
        let folder = common::folder();
        let [second, b, first, d] = Puppet::group(folder.path());
        first.0.kill();
        all_call(&[&second, &b, &d], "barrier", "died 2");
        b.block_in("regroup");
        if has_called {
            second.block_in("regroup");
        }
        second.0.kill();
        d.start("regroup");
        for puppet in [&b, &d] {
            puppet.expect(r#"lost ["0", "2"], kept [1, 3], completed 0"#);
        }
        all_call(&[&b, &d], "sum", "all 3");
    }
}

#[test]
fn a_timeout_takes_a_lent_buffer_back() {
    // The slow rank stops before its first step, or after it. Then the loan has been made, and the sum must be right.
    for (has_called, outcome) in [(false, "left 0"), (true, "all 3")] {
        let folder = common::folder();
        let [lender, slow] = Puppet::group(folder.path());
        all_call(&[&lender, &slow], "alloc", "ok");
        if has_called {
            slow.block_in("lend");
        }
        slow.0.stop();
        lender.call("timeout 20", "ok");
        lender.call("lend", "late 1");
        lender.call("fill 777", "ok");
        slow.0.resume();
        if !has_called {
            slow.start("lend");
        }
        slow.expect(outcome);
        lender.call("look", "all 777");

        lender.call("timeout 0", "ok");
        all_call(&[&lender, &slow], "regroup", "lost [], kept [0, 1], completed 1");
        all_call(&[&lender, &slow], "lend", "all 3");
    }
}
