//! Gives a served table an update of its own: each row keeps the count, mean and maximum of a sensor's readings.

use ringshard::shard::{Handler, Handlers, Rows, Supervisor, Table};
use ringshard::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Reading {
    sensor: u32,
    value: f32,
}
ringshard::message!(Reading { sensor, value }, type_id = 1);

struct Summarise;

impl Handler for Summarise {
    type Message = Reading;

    fn apply(&mut self, rows: &mut Rows<'_>, &Reading { sensor, value }: &Reading) -> Result<()> {
        if !value.is_finite() {
            return Err(Error::Invalid(format!("sensor {sensor} read {value}")));
        }
        rows.update(sensor, |row| {
            let [count, mean, maximum] = row else { panic!("a row has three columns") };
            *maximum = if *count == 0.0 { value } else { maximum.max(value) };
            *count += 1.0;
            *mean += (value - *mean) / *count;
        })
    }
}

fn main() -> Result<()> {
    Handlers::new().with(Summarise).serve_if_child();
    let table = Table::named(format!("sensors-{}", std::process::id())).shards(2).create(100, 3)?;
    let shards = Supervisor::start(&table)?;

    let send = |readings: &[(u32, f32)]| {
        let readings = Vec::from_iter(readings.iter().map(|&(sensor, value)| Reading { sensor, value }));
        let mut worker = table.worker()?;
        // The row beside each message chooses its shard.
        worker.send(readings.iter().map(|reading| (reading.sensor, reading)))?;
        worker.flush()
    };
    // A message that fails changes nothing, and costs only its own worker the connection.
    if let Err(error) = send(&[(7, f32::NAN)]) {
        println!("refused: {error}");
    }
    send(&[(7, 20.0), (16, -3.0), (7, 26.0), (16, -5.0), (7, 23.0)])?;

    for sensor in [7, 16] {
        let mut row = [0.0; 3];
        table.pull(&[sensor], &mut row)?;
        let [count, mean, maximum] = row;
        println!("sensor {sensor}: {count} readings, mean {mean}, maximum {maximum}");
    }
    shards.stop()
}
