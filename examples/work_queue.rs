//! Work that outlives its workers. Run `work_queue send`, then `work_queue` until it ends well: task 13
//! kills its first two receivers, and the third sets it aside.

use ringshard::{Error, WorkQueue};

fn main() -> Result<(), Error> {
    let work = WorkQueue::named("work");
    if std::env::args().nth(1).is_some_and(|role| role == "send") {
        let mut sender = work.sender()?;
        return (10..15_u64).try_for_each(|number| sender.send(&number));
    }
    let mut receiver = work.receiver()?;
    loop {
        let task = match receiver.recv::<u64>() {
            Err(Error::Closed) => return Ok(()),
            task => task?,
        };
        match *task {
            number if task.deliveries() > 2 => println!("{number} is set aside"),
            13 => std::process::exit(1),
            number => println!("{number} is done"),
        }
        task.ack();
    }
}
