//! A child that does as it is told, and answers each order with "ok" or an error.

use ringshard::Result;

use crate::common::{DEADLINE, Process, hear, say};
use crate::fixture::{Channel, Receiver, Sender, expect, numbered, send};

pub fn obey(args: &[String]) {
    let mut puppet = Puppet { channel: Channel::of(args), sender: None, receiver: None };
    while let Some(order) = hear() {
        match puppet.carry_out(&order) {
            Ok(()) => say("ok"),
            Err(error) => say(format_args!("{error:?}")),
        }
    }
}

struct Puppet {
    channel: Channel,
    sender: Option<Sender>,
    receiver: Option<Receiver>,
}

impl Puppet {
    fn carry_out(&mut self, order: &str) -> Result<()> {
        let words: Vec<&str> = order.split(' ').collect();
        let number = |index: usize| words[index].parse::<u64>().unwrap();
        match (words[0], &mut self.sender, &mut self.receiver) {
            ("sender", ..) => self.sender = Some(self.channel.sender()?),
            ("receiver", ..) => self.receiver = Some(self.channel.receiver()?),
            ("close", ..) => (self.sender, self.receiver) = (None, None),
            ("meet", Some(sender), _) => {
                sender.with(|sender| sender.wait_for_receivers(1, Some(DEADLINE)))?
            }
            ("send", Some(sender), _) => send(sender, number(1)..number(2))?,
            ("fill", Some(sender), _) => sender.with(|sender| {
                let mut claim = sender.claim_slice::<[u64]>(number(2) as usize)?;
                claim.fill(number(1));
                claim.commit();
                Result::<()>::Ok(())
            })?,
            // Stops half way through a message, until told to go on.
            ("claim", Some(sender), _) => sender.with(|sender| {
                let (mut claim, message) = (sender.claim_slice::<[u64]>(5)?, numbered(number(1)));
                claim[..2].copy_from_slice(&message[..2]);
                say("ok");
                hear();
                claim[2..].copy_from_slice(&message[2..]);
                claim.commit();
                Result::<()>::Ok(())
            })?,
            ("recv", _, Some(receiver)) => expect(receiver, number(1)..number(2)),
            // Leaves a message unreleased, until told to go on.
            ("hold", _, Some(receiver)) => {
                let _message = receiver.recv_timeout::<[u64]>(DEADLINE)?;
                say("ok");
                hear();
            }
            _ => panic!("cannot {order}"),
        }
        Ok(())
    }
}

impl Process {
    /// Gives a puppet an order, and waits until it is carried out.
    #[track_caller]
    pub fn order(&self, order: &str) {
        self.tell(order);
        self.expect("ok");
    }
}

impl Channel {
    /// A puppet that has carried out these orders.
    #[track_caller]
    pub fn puppet(&self, orders: &[&str]) -> Process {
        let puppet = self.spawn(obey);
        for order in orders {
            puppet.order(order);
        }
        puppet
    }
}
