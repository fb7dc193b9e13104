//! Prices for every listener. Run `broadcast send`, and two of `broadcast` or `broadcast lossy`.

use ringshard::{Broadcast, Error};

fn main() -> Result<(), Error> {
    let (prices, role) = (Broadcast::named("prices"), std::env::args().nth(1).unwrap_or_default());
    if role == "send" {
        let mut sender = prices.sender()?;
        sender.wait_for_receivers(2, None)?;
        return (0..1_000_000).try_for_each(|cents| sender.send(&(f64::from(cents) / 100.0)));
    }
    let (mut receiver, mut count) = (prices.lossy(role == "lossy").receiver()?, 0);
    loop {
        match receiver.recv_batch(1000, |_price: &f64| {}) {
            Ok(batch) => count += batch,
            Err(Error::Closed) => break,
            Err(error) => return Err(error),
        }
    }
    println!("received {count}, missed {}", receiver.missed());
    Ok(())
}
