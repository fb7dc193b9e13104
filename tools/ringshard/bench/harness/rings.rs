//! ringshard's channels as links, through the public safe API.

use std::time::Duration;

use anyhow::{Context, Result};
use ringshard::launch::Scope;
use ringshard::{
    Broadcast, Caller, Client, Error, Queue, Receiver, Sender, Server, Service, WorkQueue, WorkReceiver,
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::case::{Case, Kind, Measure, Part, Wait};
use super::workload::{Link, Outcome, SMALL, fill, play};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Small {
    bytes: [u8; SMALL],
}
ringshard::message!(Small { bytes }, type_id = 1);

#[inline(always)]
fn send(sender: &mut Sender, size: usize, number: u64) -> ringshard::Result<()> {
    if size == SMALL {
        let mut message = Small { bytes: [0; SMALL] };
        fill(&mut message.bytes, number);
        return sender.send(&message);
    }
    let mut message = sender.claim_slice::<[u8]>(size)?;
    fill(&mut message, number);
    message.commit();
    Ok(())
}

/// Evaluates `$receive` with `$T` as the type of messages of this size. Gives false at the end.
macro_rules! receive {
    ($size:expr, $T:ident => $receive:expr) => {{
        let received = if $size == SMALL {
            type $T = Small;
            $receive
        } else {
            type $T = [u8];
            $receive
        };
        match received {
            Ok(()) => Ok(true),
            Err(Error::Closed) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }};
}

/// A process has the ends that its part needs.
struct Ends<R> {
    sender: Option<Sender>,
    receiver: Option<R>,
    _idle: Vec<Sender>,
}

impl Link for Ends<Receiver> {
    #[inline(always)]
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        Ok(send(self.sender.as_mut().context("no sender")?, size, number)?)
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, max: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        let receiver = self.receiver.as_mut().context("no receiver")?;
        receive!(size, T => match max {
            1 => receiver.recv::<T>().map(|message| visit(message.as_bytes())),
            _ => receiver.recv_batch(max, |message: &T| visit(message.as_bytes())).map(drop),
        })
    }
}

impl Link for Ends<WorkReceiver> {
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        Ok(send(self.sender.as_mut().context("no sender")?, size, number)?)
    }

    fn recv(&mut self, size: usize, _: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        let receiver = self.receiver.as_mut().context("no receiver")?;
        receive!(size, T => receiver.recv::<T>().map(|task| {
            visit(task.as_bytes());
            task.ack();
        }))
    }
}

struct Requests {
    client: Client,
    /// Without echoes the server acknowledges each request, and this many are outstanding.
    in_flight: Option<usize>,
    _idle: Vec<Client>,
}

impl Link for Requests {
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        const MOST_IN_FLIGHT: usize = 64;
        self.client.send_with(|sender| send(sender, size, number))?;
        match &mut self.in_flight {
            Some(MOST_IN_FLIGHT) => drop(self.client.recv::<u8>()?),
            Some(count) => *count += 1,
            None => {}
        }
        Ok(())
    }

    fn recv(&mut self, size: usize, _: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        receive!(size, T => self.client.recv::<T>().map(|(_, reply)| visit(reply.as_bytes())))
    }
}

struct Replies {
    server: Server,
    echoes: bool,
    last: Option<Caller>,
}

impl Link for Replies {
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        Ok(self
            .server
            .replier(self.last.context("no request")?)
            .send_with(|sender| send(sender, size, number))?)
    }

    fn recv(&mut self, size: usize, _: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        receive!(size, T => loop {
            match self.server.recv_timeout::<T>(Duration::from_millis(20)) {
                Ok((request, reply)) => {
                    visit(request.as_bytes());
                    self.last = Some(reply.caller());
                    break if self.echoes { Ok(()) } else { reply.send(&0_u8) };
                }
                Err(Error::TimedOut { peer: None, .. }) if self.last.is_some() => break Err(Error::Closed),
                Err(Error::TimedOut { .. }) => {}
                Err(error) => break Err(error),
            }
        })
    }
}

/// The default, unless that would hold only a few messages.
fn capacity(case: &Case) -> usize {
    case.capacity.unwrap_or((2 * case.size + 1024).next_power_of_two().max(1 << 20))
}

/// Opens the ends of `part`. `$forth` and `$back` make the builder of the channel in each direction.
macro_rules! ends {
    ($scope:ident, $case:ident, $part:ident, $forth:expr, $back:expr) => {{
        let (forth, back, echoes) = ($forth, $back, $case.echoes($part));
        let mut ends = match $part {
            Part::Sender(_) => Ends {
                receiver: echoes.then(|| back.receiver()).transpose()?,
                sender: Some(forth.sender()?),
                _idle: idle($case).map(|_| forth.sender()).collect::<Result<_, _>>()?,
            },
            Part::Receiver(_) => Ends {
                sender: echoes.then(|| back.sender()).transpose()?,
                receiver: Some(forth.receiver()?),
                _idle: Vec::new(),
            },
        };
        let receivers = if let Part::Sender(_) = $part { $case.receivers } else { 1 };
        ends.sender.iter_mut().try_for_each(|sender| sender.wait_for_receivers(receivers, None))?;
        wait_for_all_senders($scope, $case, $part)?;
        play($case, $part, ends)
    }};
}

fn idle(case: &Case) -> std::ops::Range<usize> {
    1..if case.measure == Measure::Throughput { 1 } else { case.senders }
}

/// A receiver ends once no sender is attached, so none may start, and finish, before the last has come.
fn wait_for_all_senders(scope: &Scope, case: &Case, part: Part) -> Result<()> {
    let senders = case.parts().len() - case.receivers;
    if senders > 1 && matches!(part, Part::Sender(_)) {
        ringshard::group::Group::named(scope.name("senders"))
            .dir(scope.dir())
            .capacity(4096)
            .join(senders)?;
    }
    Ok(())
}

pub fn run(scope: &Scope, case: &Case, part: Part) -> Result<Outcome> {
    let wait = if case.wait == Wait::Spin { ringshard::Wait::Spin } else { ringshard::Wait::default() };
    macro_rules! named {
        ($kind:ident, $name:literal) => {
            $kind::named(scope.name($name)).dir(scope.dir()).wait(wait).capacity(capacity(case))
        };
    }
    match (case.kind, part) {
        (Kind::Queue, _) => ends!(scope, case, part, named!(Queue, "forth"), named!(Queue, "back")),
        (Kind::Broadcast, _) => {
            ends!(scope, case, part, named!(Broadcast, "forth"), named!(Broadcast, "back"))
        }
        (Kind::WorkQueue, _) => {
            ends!(scope, case, part, named!(WorkQueue, "forth"), named!(WorkQueue, "back"))
        }
        (Kind::Service, Part::Sender(_)) => {
            let service = named!(Service, "service");
            let (mut client, _idle) =
                (service.client()?, idle(case).map(|_| service.client()).collect::<Result<_, _>>()?);
            client.send_with(|sender| sender.wait_for_receivers(1, None))?;
            wait_for_all_senders(scope, case, part)?;
            play(case, part, Requests { client, in_flight: (!case.echoes(part)).then_some(0), _idle })
        }
        (Kind::Service, Part::Receiver(_)) => play(
            case,
            part,
            Replies { server: named!(Service, "service").server()?, echoes: case.echoes(part), last: None },
        ),
    }
}
