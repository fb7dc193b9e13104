//! The tables that Python cannot make: `tables write` leaves one of each split, and `tables read` checks them.

use ringshard::shard::{Split, Table};

fn main() -> ringshard::Result<()> {
    let is_writer = std::env::args().nth(1).is_some_and(|role| role == "write");
    let values = Vec::from_iter((0..120).map(|value| value as f32));
    for (name, split) in [("columns", Split::Columns), ("shared", Split::Shared)] {
        if is_writer {
            let table = Table::named(name).split(split).shards(2).persistent(true).create(3, 40)?;
            table.write_rows(0, &values)?;
        } else {
            let table = Table::named(name).open()?;
            let mut pulled = vec![0.0; values.len()];
            table.pull(&[0, 1, 2], &mut pulled)?;
            assert_eq!((table.split(), table.shards(), table.columns()), (split, 2, 40));
            assert_eq!(pulled, values);
        }
    }
    Ok(())
}
