//! A queue between two processes. Run `queue send` and `queue`, in either order.

use ringshard::{Error, Queue};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Tick {
    id: u64,
    price: f64,
}
ringshard::message!(Tick { id, price }, type_id = 1);

fn main() -> Result<(), Error> {
    let queue = Queue::named("ticks");
    if std::env::args().nth(1).is_some_and(|role| role == "send") {
        let mut ticks = queue.sender()?;
        return (0..5).try_for_each(|id| ticks.send(&Tick { id, price: 9.5 }));
    }
    let mut ticks = queue.receiver()?;
    loop {
        match ticks.recv::<Tick>() {
            Ok(tick) => println!("tick {} at {}", tick.id, tick.price),
            Err(Error::Closed) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}
