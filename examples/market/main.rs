//! The strategy of a market whose feed is in C++, and whose readers are in Python and Java. See docs/c.md.

use ringshard::message::Text;
use ringshard::{Broadcast, Error};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Tick {
    id: u64,
    price: f64,
    symbol: Text<8>,
}
ringshard::message!(Tick { id, price, symbol }, type_id = 1);

fn main() -> ringshard::Result<()> {
    let mut ticks = Broadcast::named("market").receiver()?;
    let mut bought = 0;
    loop {
        match ticks.recv::<Tick>() {
            Ok(tick) => bought += u32::from(tick.price < 102.0),
            Err(Error::Closed) => break,
            Err(error) => return Err(error),
        }
    }
    println!("bought {bought}");
    Ok(())
}
