//! The arguments that name a queue.

use ringshard::Queue;

use crate::command::units;

#[derive(clap::Args)]
pub struct QueueArgs {
    /// The queue's name. Whoever comes first creates it
    name: String,
    /// The size of each sender's ring, which bounds a line's [default: the existing queue's, or 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    capacity: Option<usize>,
}

impl QueueArgs {
    pub fn builder(&self) -> Queue {
        self.capacity.into_iter().fold(Queue::named(&self.name), Queue::capacity)
    }
}

fn capacity(text: &str) -> Result<usize, &'static str> {
    match units::size(text)? {
        bytes @ 1..=0x4000_0000 => Ok(bytes),
        _ => Err("expected a size above zero, and up to 1 GiB"),
    }
}
