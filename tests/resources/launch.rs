//! The entry point of children, and the restart policy.

use std::env;
use std::process::{Command, Stdio};
use std::time::Duration;

use ringshard::Error;
use ringshard::launch::{Exit, Job, RestartPolicy, run_if_child};

use crate::common::folder;
use crate::dying::dying_of;

/// Tests that start children run this one in them.
#[test]
#[ignore = "the entry points of child processes"]
fn entry_points() {
    run_if_child("echo twice", |_, arguments| Err(Error::Invalid(arguments.repeat(2))));
    run_if_child("echo", |_, arguments| Err(Error::Invalid(arguments.into())));
    run_if_child("blame", |_, _| exit_of(dying_of("KILL")).check());
    run_if_child("nest", |_, _| {
        if env::var_os("IS_GRANDCHILD").is_some() {
            return Err(Error::Invalid("the grandchild took the assignment".into()));
        }
        run_if_child("nest", |_, _| Err(Error::Invalid("the child took the assignment twice".into())));
        let grandchild = || {
            let mut command = this_program(&[]);
            command.env("IS_GRANDCHILD", "1");
            command
        };
        assert!(grandchild().status().unwrap().success());
        exit_of(grandchild()).check()
    });
}

fn this_program(wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["launch::entry_points", "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
    command
}

fn exit_of(command: Command) -> Exit {
    run(command, None)
}

fn run(mut command: Command, assignment: Option<(&str, &str)>) -> Exit {
    let folder = folder();
    let mut job = Job::new("test", Some(folder.path())).unwrap();
    if let Some((entry_point, arguments)) = assignment {
        job.scope().assign(&mut command, entry_point, arguments);
    }
    job.spawn("child", command).unwrap();
    job.wait(Duration::MAX).unwrap().unwrap()
}

#[test]
fn a_child_runs_only_its_own_entry_point_even_under_a_wrapper() {
    for wrapper in [&[][..], &["sh", "-c", r#""$@"; exit $?"#, "sh"]] {
        let exit = run(this_program(wrapper), Some(("echo", "a: b\nc")));
        assert_eq!((exit.status.code(), exit.last_words.as_str()), (Some(1), "a: b\nc"));
    }
}

#[test]
fn a_child_that_loses_a_peer_says_so_in_its_exit_code() {
    assert_eq!(run(this_program(&[]), Some(("blame", ""))).status.code(), Some(Exit::PEER_DIED));
}

#[test]
fn a_childs_own_children_do_not_take_its_assignment() {
    run(this_program(&[]), Some(("nest", ""))).check().unwrap();
}

#[test]
fn deaths_from_outside_are_not_failures() {
    for signal in ["KILL", "TERM", "HUP"] {
        let exit = exit_of(dying_of(signal));
        let mut policy = RestartPolicy::new(1, 3);
        let pauses = [(); 3].map(|()| policy.record(&exit, 0));
        assert_eq!(pauses, [Some(Duration::ZERO), Some(Duration::ZERO), None], "{signal}");
    }
}

#[test]
fn failures_wait_longer_each_time_until_the_work_advances() {
    for exit in [exit_of(Command::new("false")), exit_of(dying_of("USR1"))] {
        let mut policy = RestartPolicy::new(7, u64::MAX);
        let mut pause_ms = |work_done| policy.record(&exit, work_done).map(|pause| pause.as_millis());
        assert_eq!([5, 5, 4, 5, 5, 5].map(&mut pause_ms), [0, 50, 100, 150, 200, 200].map(Some));
        assert_eq!([6; 6].map(&mut pause_ms), [0, 50, 100, 150, 200, 200].map(Some));
        assert_eq!(pause_ms(6), None);
    }
}
