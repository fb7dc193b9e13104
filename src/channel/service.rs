//! Request and reply: many clients, one server.

use std::sync::atomic::Ordering::Relaxed;

use super::layout::AT_MOST_ONCE;
use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Client, Server};
use crate::Result;

use crate::segment::Kind;

/// A channel on which clients send requests to one server, and each gets its own replies.
///
/// This is a builder: whoever first asks it for a handle creates the channel.
///
/// ```
/// let squares = ringshard::Service::named("doc-service");
/// let mut server = squares.server()?;
/// std::thread::spawn(move || {
///     let (number, reply) = server.recv::<u64>()?;
///     reply.send(&number.pow(2))
/// });
/// assert_eq!(*squares.client()?.call::<u64, u64>(&7)?, 49);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Service {
    options: Options,
    at_most_once: bool,
}

impl Service {
    /// The service of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options::named(name), at_most_once: false }
    }

    option_methods!();

    /// How many clients it can have at once, up to 1,024. The default is the existing service's, or
    /// 128. Only lanes that have been used take memory: two for each client.
    pub fn max_clients(mut self, count: usize) -> Self {
        self.options.senders = Some(count);
        self
    }

    /// Makes a new server drop the requests that an earlier one took, instead of serving them again. It holds for the whole
    /// service, from when any peer asks for it.
    pub fn at_most_once(mut self, yes: bool) -> Self {
        self.at_most_once = yes;
        self
    }

    fn configure(&self, channel: Channel) -> Result<Channel> {
        if self.at_most_once {
            channel.segment.require_version_2("`at_most_once`")?;
            // Relaxed: the commit of a client's request releases it to the server.
            channel.control_word(AT_MOST_ONCE).store(1, Relaxed);
        }
        Ok(channel)
    }

    /// Attaches a client. Its requests wait for the first server.
    pub fn client(&self) -> Result<Client> {
        Client::new(self.configure(Channel::open(&self.options, Kind::Service)?)?)
    }

    /// Attaches the server. It goes on from the first request that no earlier one released, and waits
    /// for new clients when all have gone.
    pub fn server(&self) -> Result<Server> {
        Server::new(
            self.configure(Channel::open_to_receive(&self.clone().keep_open(true).options, Kind::Service)?)?,
        )
    }
}
