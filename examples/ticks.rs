//! The Rust end of a conversation with Python: for each batch of ticks, it sends back the dearest.
//! `docs/python.md` has the other end.

use ringshard::{Error, Queue};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Tick {
    id: u64,
    price: f64,
}
ringshard::message!(Tick { id, price }, type_id = 1);

fn main() -> ringshard::Result<()> {
    let (mut ticks, mut best) = (Queue::named("ticks").receiver()?, Queue::named("best-ticks").sender()?);
    loop {
        let batch = match ticks.recv::<[Tick]>() {
            Err(Error::Closed) => return Ok(()),
            batch => batch?,
        };
        if let Some(dearest) = batch.iter().max_by(|a, b| a.price.total_cmp(&b.price)) {
            best.send(dearest)?;
        }
    }
}
