//! A server that adds up numbers. Run `service serve` and `service`, in either order.

use ringshard::{Error, Service};

fn main() -> Result<(), Error> {
    let sums = Service::named("sums");
    if std::env::args().nth(1).is_none_or(|role| role != "serve") {
        println!("{}", *sums.client()?.call::<[f64], f64>(&[1.0, 2.0, 3.5])?);
        return Ok(());
    }
    let mut server = sums.server()?;
    loop {
        match server.recv::<[f64]>() {
            Ok((numbers, reply)) => reply.send(&numbers.iter().sum::<f64>())?,
            Err(Error::PeerDied(client)) => eprintln!("{client} died"),
            Err(error) => return Err(error),
        }
    }
}
