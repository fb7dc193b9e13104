//! The errors of a call that gave up waiting. They name whoever held it up.

use bytesize::ByteSize;

use super::member::Member;
use crate::error::Keeping;
use crate::protocol::broadcast::AnyFlow;
use crate::protocol::spsc::Writer;
use crate::segment::{Kind, Role, Watch};
use crate::wait::Deadline;
use crate::{Error, PeerInfo};

/// The likeliest culprit among the watched peers, and a clause about it.
fn suspect(watch: &Watch, role: Role) -> (Option<PeerInfo>, String) {
    match watch.suspect() {
        None => (None, format!("no {role} is attached")),
        Some((1, peer)) => (Some(peer.clone()), format!("{peer} is {}", peer.state)),
        Some((count, peer)) => (Some(peer.clone()), format!("of {count} {role}s, {peer} is {}", peer.state)),
    }
}

#[cold]
pub(super) fn no_message(member: &Member, senders: &Watch, kept: u64, deadline: Deadline) -> Error {
    let Deadline::After(timeout) = deadline else { return Error::Empty };
    let (peer, clause) = suspect(senders, member.other_role());
    let channel = &member.channel;
    Error::waited(
        timeout,
        "a message",
        channel.segment.place(),
        &format!("nothing is unread, and {clause}{}", Keeping(kept)),
        peer,
    )
}

/// `slowest` is the slot of the receiver that holds `writer` back, if one in particular does.
#[cold]
pub(super) fn no_room(
    member: &Member,
    writer: &Writer<AnyFlow>,
    receivers: &Watch,
    slowest: Option<usize>,
    deadline: Deadline,
) -> Error {
    let channel = &member.channel;
    let held = (channel.geometry.kind == Kind::WorkQueue).then(|| channel.held_tasks(member.peer.slot()));
    let (slowest, kept) = match held.flatten() {
        Some((holder, tasks)) => (Some(holder), tasks),
        None => (slowest, writer.slowest().map_or(0, |(_, kept)| kept)),
    };
    let Deadline::After(timeout) = deadline else { return Error::Full { kept } };
    let (peer, clause) = match slowest.filter(|&slot| channel.segment.state(slot).is_present()) {
        _ if writer.held_by().is_some() => {
            (None, format!("its recorder (pid {}) is behind", writer.held_by().unwrap_or(0)))
        }
        Some(slot) => {
            let peer = channel.segment.describe(slot);
            (Some(peer.clone()), format!("{peer} is {}", peer.state))
        }
        None => suspect(receivers, member.other_role()),
    };
    let lag = ByteSize(writer.position().saturating_sub(writer.head()));
    Error::waited(
        timeout,
        "room",
        channel.segment.place(),
        &format!("{clause}, with {lag} unreleased{}", Keeping(kept)),
        peer,
    )
}
