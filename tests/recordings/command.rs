//! `record`, `replay`, `export`, `inspect` and `dump`.

use std::fs;
use std::io::Read;
use std::time::{Duration, Instant};

use ringshard::{Error, Queue};
use serde_json::Value;

use crate::fixture::{Seen, Site, numbered, receive, send};

#[test]
fn record_ends_well_on_a_signal_a_count_and_the_senders_end() {
    for ending in ["signal", " --count 300", "close"] {
        let site = Site::new();
        let mut recorder = site.start_recorder(&format!(
            " --create broadcast{}",
            if ending.starts_with(' ') { ending } else { "" }
        ));
        let mut sender = site.broadcast().sender().unwrap();
        send(&mut sender, 0..300);
        match ending {
            "signal" => nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(recorder.0.id() as i32),
                nix::sys::signal::SIGTERM,
            )
            .unwrap(),
            "close" => drop(sender),
            _ => send(&mut sender, 300..600),
        }
        assert!(recorder.0.wait().unwrap().success());
        assert_eq!(site.read(), numbered(0..300), "{ending}");
    }
}

#[test]
fn record_says_what_it_cannot_do() {
    let site = Site::new();
    let (code, _, error) = site.output("record c -o rec");
    assert!(code == Some(1) && error.contains("--create") && !site.file("rec").exists(), "{error}");
    let _work = ringshard::WorkQueue::named("w").dir(site.dir()).sender().unwrap();
    assert!(site.output("record w -o rec").2.contains("is a work-queue"));

    let lane = site.queue().external_sender().unwrap();
    let mut recorder = site.start_recorder("");
    lane.close();
    let mut warning = String::new();
    recorder.0.stderr.take().unwrap().read_to_string(&mut warning).unwrap();
    assert!(warning.contains("lossily, since it has an external sender"), "{warning}");
}

#[test]
fn a_full_disk_is_a_clear_error_and_loses_nothing_that_was_written() {
    let site = Site::new();
    let mut sender = site.broadcast().sender().unwrap();
    let mut command = site.command("sh");
    command.args(["-c", r#"ulimit -f 40; exec "$0" record c -o rec"#, env!("CARGO_BIN_EXE_ringshard")]);
    let recording = std::thread::spawn(move || command.output().unwrap());
    crate::common::wait_until("it records", || site.file("rec/00000001.ringshard").exists());
    send(&mut sender, 0..5000);
    let output = recording.join().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && error.contains("all that was written can be read"), "{error}");
    let seen = site.read();
    assert!(seen.len() > 30 && seen == numbered(0..seen.len() as u64));
}

#[test]
fn replay_keeps_the_pace_and_the_bounds() {
    let site = Site::new();
    let mut sender = site.broadcast().stamps(ringshard::Stamps::All).sender().unwrap();
    let running = site.record(site.recorder());
    send(&mut sender, 0..10);
    std::thread::sleep(Duration::from_millis(200));
    send(&mut sender, 10..20);
    running.stop();
    let replay = |options: &str| {
        let (mut receiver, started) =
            (Queue::named("again").dir(site.dir()).receiver().unwrap(), Instant::now());
        assert_eq!(site.output(&format!("replay rec again{options}")).0, Some(0));
        let numbers = std::iter::from_fn(|| match receiver.try_recv::<[u64]>() {
            Err(Error::Closed) => None,
            received => Some(received.unwrap()[0]),
        });
        (Vec::from_iter(numbers), started.elapsed().as_millis())
    };
    assert!(matches!(replay(""), (numbers, 200..) if numbers == Vec::from_iter(0..20)));
    assert!(matches!(replay(" --speed 0.5 --from 9 --to 10"), (numbers, 400..) if numbers == [9, 10]));
    let line = &site.output("dump rec --from 10 --to 10").1;
    let time = line.split(' ').nth(3).unwrap();
    assert_eq!(replay(&format!(" --speed max --from {time}")).0, Vec::from_iter(10..20));
    assert_eq!(replay(" --to 0s").0, [0]);
    assert_eq!(site.output("replay rec again --speed 0").0, Some(2));

    let mut receiver = ringshard::Broadcast::named("b").dir(site.dir()).receiver().unwrap();
    site.output("replay rec b --speed max --receivers 1");
    assert_eq!(receive(&mut receiver), 0);
}

#[test]
fn a_damaged_recording_is_shown_and_exported_and_fails_the_command() {
    let site = Site::recorded(|builder| builder, 100);
    let json = |arguments| serde_json::from_str::<Value>(&site.output(arguments).1).unwrap();
    assert_eq!(
        (&json("inspect rec --json")["messages"], &json("dump rec --json")[3]["value"][0]),
        (&100.into(), &3.into())
    );
    assert_eq!(site.output("export rec -o x.csv").0, Some(2));

    let mut bytes = fs::read(&site.paths()[0]).unwrap();
    bytes[5000] ^= 1;
    fs::write(&site.paths()[0], bytes).unwrap();
    let seen = site.read();
    let Some(Seen::Damage(offset)) = seen.iter().find(|seen| matches!(seen, Seen::Damage(_))) else {
        panic!()
    };
    assert_eq!(json("inspect rec --json")["damage"][0]["offset"], *offset);
    let (code, _, error) = site.output("export rec -o x.jsonl");
    assert!(code == Some(1) && error.contains(&format!("offset {offset}")), "{error}");
    assert_eq!(fs::read_to_string(site.file("x.jsonl")).unwrap().lines().count(), seen.len() - 1);
}
