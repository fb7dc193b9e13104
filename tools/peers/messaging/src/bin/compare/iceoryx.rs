//! iceoryx2's publish and subscribe, made lossless. A message of one byte marks the end.

use std::hint::spin_loop;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe;
use ringshard::launch::Scope;

use crate::harness::case::{Case, Part};
use crate::harness::workload::{Link, Outcome, fill, play};

struct Ports {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Option<Subscriber<ipc::Service, [u8], ()>>,
    output: publish_subscribe::PortFactory<ipc::Service, [u8], ()>,
}

impl Link for Ports {
    #[inline(always)]
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        loop {
            // SAFETY: shared memory is never uninitialised, and any bits are bytes.
            let mut sample = unsafe { self.publisher.loan_slice_uninit(size)?.assume_init() };
            fill(sample.payload_mut(), number);
            // A full buffer drops the sample until the subscriber has connected.
            if sample.send()? > 0 || size == 1 {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    fn recv(&mut self, _: usize, _: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        let subscriber = self.subscriber.as_ref().expect("it is there until the drop");
        loop {
            match subscriber.receive()? {
                Some(sample) if sample.len() == 1 => return Ok(false),
                Some(sample) => break visit(sample.payload()),
                None => spin_loop(),
            }
        }
        Ok(true)
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.subscriber = None;
        let _ = self.send(1, 0);
        while self.output.dynamic_config().number_of_subscribers() > 0 {
            sleep(Duration::from_millis(1));
        }
    }
}

pub fn run(scope: &Scope, case: &Case, part: Part) -> Result<Outcome> {
    set_log_level(LogLevel::Error);
    let node =
        NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create::<ipc::Service>()?;
    let open = |name| {
        let service =
            node.service_builder(&scope.name(name).as_str().try_into()?).publish_subscribe::<[u8]>();
        let service =
            service.enable_safe_overflow(false).history_size(0).max_publishers(1).max_subscribers(1);
        // As many bytes in flight as ringshard has, and at least three messages.
        let buffer = ((1 << 20) / case.size).max(3);
        anyhow::Ok(
            service
                .payload_alignment(Alignment::new(64).expect("a power of two"))
                .subscriber_max_buffer_size(buffer)
                .open_or_create()?,
        )
    };
    let (forth, back) = (open("forth")?, open("back")?);
    let (output, input) = if matches!(part, Part::Sender(_)) { (forth, back) } else { (back, forth) };
    let publisher = output.publisher_builder().initial_max_slice_len(case.size);
    let publisher = publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?;
    let subscriber = Some(input.subscriber_builder().create()?);
    while output.dynamic_config().number_of_subscribers() == 0 {
        sleep(Duration::from_millis(1));
    }
    play(case, part, Ports { publisher, subscriber, output })
}
