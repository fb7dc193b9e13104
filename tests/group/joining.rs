//! Joining, and what a group takes and leaves in its folder.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, thread};

use ringshard::Error;
use ringshard::group::Group;

use crate::common::{self, DEADLINE, Process, files_in};
use crate::fixture::{assert_invalid, assert_mentions, assert_usable};
use crate::puppet::{self, Puppet, all_call};

#[test]
fn g1_a_rank_that_never_joins_is_named() {
    let folder = common::folder();
    thread::scope(|scope| {
        for (rank, timeout_ms) in [(0, 50), (2, 200)] {
            let builder = Group::named("g").dir(folder.path()).rank(rank);
            scope.spawn(move || {
                let outcome = builder.timeout(Duration::from_millis(timeout_ms)).join(3);
                let Err(Error::TimedOut { message, .. }) = outcome else { panic!("{outcome:?}") };
                assert_mentions(&message, &["rank 1, which has not joined"]);
            });
        }
    });
}

#[test]
fn the_environment_says_what_to_join() {
    let folder = common::folder();
    let dir = format!("RINGSHARD_DIR={}", folder.path().display());
    let spawn = |variables: &[&str]| {
        let wrapper =
            [&["env", "-u", "RANK", "-u", "LOCAL_WORLD_SIZE", &dir, "RINGSHARD_GROUP=g"], variables];
        Puppet(Process::spawn_under(&wrapper.concat(), puppet::from_env, &[]))
    };
    let [b, a] = ["RANK=1", "RANK=0"].map(|rank| spawn(&[rank, "WORLD_SIZE=2"]));
    a.expect("joined 0 of 2");
    b.expect("joined 1 of 2");
    assert!(folder.path().read_dir().unwrap().next().is_some());
    for (variables, why) in [
        (&["WORLD_SIZE=2"][..], "cannot read RANK"),
        (&["RANK=one", "WORLD_SIZE=2"], "RANK must be a whole number"),
        (&["RANK=2", "WORLD_SIZE=2"], "no rank 2 among 2"),
        (&["RANK=0", "WORLD_SIZE=4", "LOCAL_WORLD_SIZE=2"], "one host"),
    ] {
        assert_mentions(&spawn(variables).expect("failed"), &[why]);
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let folder = common::folder();
    let named = || Group::named("g").dir(folder.path()).timeout(DEADLINE);
    assert_invalid(named().join(0), &["1 to 256"]);
    assert_invalid(named().join(257), &["1 to 256"]);
    assert_invalid(named().id("x".repeat(249)).join(1), &["248"]);
    assert_invalid(named().capacity(usize::MAX).join(1), &["1 GiB"]);
    assert_eq!(files_in(folder.path()), 0);

    let members = Puppet::group::<2>(folder.path());
    assert!(matches!(named().join(2), Err(Error::Busy { .. })));
    assert!(matches!(named().rank(1).join(2), Err(Error::Busy { .. })));
    assert!(matches!(named().rank(2).join(3), Err(Error::Mismatch { .. })));
    assert!(matches!(named().capacity(4096).join(2), Err(Error::Mismatch { .. })));
    all_call(&members.each_ref(), "sum", "all 3");
}

#[test]
fn every_rank_is_told_of_a_duplicate_id() {
    let folder = common::folder();
    thread::scope(|scope| {
        for (rank, id) in ["twin", "other", "twin"].into_iter().enumerate() {
            let builder = Group::named("g").dir(folder.path()).rank(rank).id(id).timeout(DEADLINE);
            scope.spawn(move || assert_invalid(builder.join(3), &["ranks 0 and 2", "\"twin\""]));
        }
    });
}

#[test]
fn a_name_can_be_joined_again_at_once() {
    let folder = common::folder();
    thread::scope(|scope| {
        for index in 0..3 {
            let builder = Group::named("g").dir(folder.path()).capacity(4096).timeout(DEADLINE);
            scope.spawn(move || {
                for round in 0..40 {
                    let builder = builder.clone();
                    let builder = if round % 4 < 2 { builder } else { builder.rank((index + round) % 3) };
                    assert_usable(&mut builder.join(3).unwrap());
                }
            });
        }
    });
}

#[test]
fn a_name_can_be_joined_again_after_all_were_killed() {
    let folder = common::folder();
    drop(Puppet::group::<3>(folder.path()));
    let members = Puppet::group::<2>(folder.path());
    all_call(&members.each_ref(), "sum", "all 3");
}

#[test]
fn eight_ranks_fit_in_64_mb_and_leave_nothing() {
    let folder = common::folder();
    let members = Puppet::group::<8>(folder.path());
    all_call(&members.each_ref(), "sum", "all 36");
    all_call(&members.each_ref(), "alloc", "ok");
    let files: Vec<_> =
        fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap()).collect();
    assert_eq!(files.len(), 1, "a buffer has no name");
    // The length includes the lanes that nobody has used yet.
    assert!(files[0].len().max(files[0].blocks() * 512) < 64_000_000, "{files:?}");
    members.into_iter().for_each(|member| member.0.finish());
    assert_eq!(files_in(folder.path()), 0);
}
