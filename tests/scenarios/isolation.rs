//! Containers: small filesystems, PID namespaces and other users.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use ringshard::{Error, PeerState};

use crate::common::{files_in, hear, is_permitted, say, skip};
use crate::fixture::{Channel, Kind, assert_died, expect, recv, send};
use crate::puppet::obey;

scenarios!(
    m4_a_small_filesystem_is_an_error,
    m9_peers_in_separate_pid_namespaces,
    m9_users_share_through_a_group
);

fn m4_a_small_filesystem_is_an_error(kind: Kind) {
    let (channel, private_mounts) = (Channel::new(kind), ["unshare", "--map-root-user", "--mount"]);
    let mount = ["mount", "-t", "tmpfs", "tmpfs", channel.folder.to_str().unwrap()];
    let script = format!("{} && exec \"$0\"", mount.join(" "));
    if is_permitted(&[&private_mounts[..], &["sh", "-c", &script]].concat()) {
        channel.spawn_under(&private_mounts, fill_a_small_filesystem).finish();
    }
}

pub fn fill_a_small_filesystem(args: &[String]) {
    let channel = Channel::of(args).with_capacity(None);
    let mount =
        Command::new("mount").args(["-t", "tmpfs", "-o", "size=64m", "tmpfs"]).arg(&channel.folder).status();
    assert!(mount.unwrap().success());
    let needs = match channel.kind {
        Kind::WorkQueue => ["needs 144", "needs 1.1 MiB"],
        Kind::Service => ["needs 256", "needs 1.0 MiB"],
        _ => ["needs 128", "needs 1.0 MiB"],
    };
    let too_large = channel.with_capacity(128 << 20).sender();
    assert_fails!(too_large, Error::NoSpace { .. }, needs[0], "64.0 MiB free", "--shm-size");
    assert_eq!(files_in(&channel.folder), 0);

    let unread = ringshard::Queue::named("unread").dir(&channel.folder).capacity(32 << 20);
    unread.sender().unwrap().send(&b"kept"[..]).unwrap();
    let too_large = channel.with_capacity(128 << 20).sender();
    assert_fails!(too_large, Error::NoSpace { .. }, "`ringshard gc --force` would free 32.");
    fs::remove_file(channel.folder.join("unread")).unwrap();

    let (mut sender, mut receiver) = (channel.sender().unwrap(), channel.receiver().unwrap());
    fs::write(channel.folder.join("ballast"), vec![1; 64 << 20]).unwrap_err();
    if !channel.kind.is_broadcast() {
        assert_fails!(channel.sender(), Error::NoSpace { .. }, needs[1], "0 B free");
    }
    // Several laps touch every page, and a hole would now be SIGBUS.
    for start in (0..100_000).step_by(1000) {
        send(&mut sender, start..start + 1000).unwrap();
        expect(&mut receiver, start..start + 1000);
    }
}

#[cfg(feature = "cli")]
#[test]
fn a_folder_on_overlayfs_is_refused() {
    let folder = crate::common::folder();
    let mount =
        "cd \"$0\" && mkdir -p a b c d && mount -t overlay -o lowerdir=a,upperdir=b,workdir=c overlay d";
    let start = ["unshare", "--map-root-user", "--mount", "sh", "-c"];
    let (path, send) = (folder.path().to_str().unwrap(), format!("{mount} && RINGSHARD_DIR=d \"$1\" send q"));
    if is_permitted(&[&start[..], &[mount, path]].concat()) {
        let output = Command::new(start[0])
            .args(&start[1..])
            .args([&send, path, env!("CARGO_BIN_EXE_ringshard")])
            .output()
            .unwrap();
        // Older kernels refuse to make the file at all.
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot create"), "{output:?}");
    }
}

fn m9_peers_in_separate_pid_namespaces(kind: Kind) {
    let own_pids = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"];
    if !is_permitted(&own_pids) {
        return;
    }
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    let sender = channel.spawn_under(&own_pids, obey);
    sender.order("sender");
    sender.tell("send 0 1000\nclaim 0");
    expect(&mut receiver, 0..1000);
    (0..2).for_each(|_| sender.expect("ok"));
    assert_eq!(receiver.peers()[0].state, PeerState::Alive);
    // Its input stays open, so that it cannot leave in good order first.
    sender.signal(nix::sys::signal::Signal::SIGKILL);
    assert_died(recv(&mut receiver), kind.roles()[0], 1);
}

fn m9_users_share_through_a_group(kind: Kind) {
    const GROUP: u32 = 61_000;
    let mut channel = Channel::new(kind);
    if !Uid::effective().is_root() || chown(&channel.folder, None, Some(GROUP)).is_err() {
        skip("only root can act as other users");
        return;
    }
    // Open to all, so that it is the file's mode that keeps a user out.
    fs::set_permissions(&channel.folder, Permissions::from_mode(0o2777)).unwrap();
    for group_access in [false, true] {
        channel.group_access = group_access;
        let [owner, member, outsider] =
            [(61_001, GROUP), (61_002, GROUP), (61_003, 61_003)].map(|(user, group)| {
                let puppet = channel.spawn(obey_as_user);
                puppet.order(&format!("{user} {group}"));
                puppet
            });
        owner.order("receiver");
        outsider.tell("sender");
        assert!(outsider.hear().contains("PermissionDenied"));
        member.tell("sender");
        if group_access {
            member.expect("ok");
            member.tell("send 0 1000");
            owner.order("recv 0 1000");
        } else {
            assert!(member.hear().contains("PermissionDenied"));
        }
        owner.finish();
        member.finish();
        assert_eq!(files_in(&channel.folder), 0);
    }
}

pub fn obey_as_user(args: &[String]) {
    let ids: Vec<u32> = hear().unwrap().split(' ').map(|id| id.parse().unwrap()).collect();
    setgroups(&[Gid::from_raw(ids[1])]).unwrap();
    setgid(Gid::from_raw(ids[0])).unwrap();
    setuid(Uid::from_raw(ids[0])).unwrap();
    say("ok");
    obey(args);
}
