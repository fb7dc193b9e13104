//! Reads bytes as a script that uses a real channel and overwrites parts of its file. Any call may
//! fail, but none may panic, hang or leave the mapping. The fuzzer and the tests share it.

use std::fs::File;
use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use ringshard::{Result, Untyped};

use crate::kinds::{Held, KINDS, Kind, MAX_BYTES, NAME, Rx, Tx};

const PAGE_BYTES: u64 = 4096;
const MAX_STEPS: usize = 64;

struct Script<'a>(&'a [u8]);

impl Script<'_> {
    /// Zeros follow the end.
    fn number(&mut self, bytes: usize) -> u64 {
        (0..bytes).map(|index| u64::from(*self.0.split_off_first().unwrap_or(&0)) << (8 * index)).sum()
    }

    /// A word of the file. Of the type descriptions only the first page counts.
    fn offset(&mut self, file_bytes: u64) -> u64 {
        let page = self.number(1) % (file_bytes.div_ceil(PAGE_BYTES) - 7);
        // Control words lie at the start of a block, and a work queue's headers at the end of a line.
        let within = match self.number(1) {
            block @ 0..128 => block / 8 % 9 * 128 + block % 4 * 8,
            128..160 => self.number(1) % 64 * 64 + 56,
            _ => self.number(2) % 512 * 8,
        };
        (if page < 2 { page } else { page + 7 } * PAGE_BYTES + within).min(file_bytes - 8)
    }

    fn word(&mut self, old: u64) -> u64 {
        match self.number(1) % 7 {
            0 => self.number(1),
            1 => self.number(2) * 8,
            2 => old.wrapping_add_signed(i64::from(self.number(1) as i8) * 8),
            3 => old ^ 1 << (self.number(1) % 64),
            4 => (1_u64 << (self.number(1) % 64)).wrapping_add_signed(i64::from(self.number(2) as i16)),
            // A record's header.
            5 => {
                [1, u64::from(u32::MAX), old >> 32][self.number(1) as usize % 3] << 32
                    | (self.number(2) % 4200)
            }
            _ => self.number(8),
        }
    }

    /// Changes a word, and may repeat it through its page.
    fn damage(&mut self, file: &File, repeats: bool) {
        let file_bytes = file.metadata().unwrap().len();
        let (offset, mut old) = (self.offset(file_bytes), [0; 8]);
        file.read_exact_at(&mut old, offset).unwrap();
        let word = self.word(u64::from_le_bytes(old));
        let end =
            if repeats { (offset + 1).next_multiple_of(PAGE_BYTES).min(file_bytes) } else { offset + 8 };
        let stride = if repeats { 8 << (self.number(1) % 9) } else { 8 };
        (offset..end)
            .step_by(stride)
            .for_each(|offset| file.write_all_at(&word.to_le_bytes(), offset).unwrap());
    }
}

fn read(bytes: &[u8]) {
    black_box(bytes.iter().fold(0, |sum, byte| sum ^ byte));
}

fn receive_any(receiver: &mut Rx, reply: &[u8]) -> Result<()> {
    match receiver {
        Rx::Receiver(receiver) => {
            receiver.recv_batch_timeout(100, Duration::ZERO, |message: &Untyped| read(message.bytes()))?;
        }
        Rx::Work(receiver) => {
            let task = receiver.recv_timeout::<Untyped>(Duration::ZERO)?;
            read(task.bytes());
            let number = task.get::<u64>().copied();
            task.ack();
            black_box(number?);
        }
        Rx::Server(server) => {
            let (request, replier) = server.recv_timeout::<Untyped>(Duration::ZERO)?;
            read(request.bytes());
            replier.send_timeout(reply, Duration::ZERO)?;
        }
    }
    Ok(())
}

/// The first byte chooses the kind. `folder` is empty.
pub fn run(folder: &Path, script: &[u8]) {
    let mut script = Script(script);
    let kind = KINDS[script.number(1) as usize % KINDS.len()];
    let mut receivers = [Some(kind.receiver(folder).unwrap()), None];
    let mut senders = [Some(kind.sender(folder).unwrap()), None];
    let file = File::options().read(true).write(true).open(folder.join(NAME)).unwrap();
    let mut held: Vec<Held> = Vec::new();
    for _ in 0..MAX_STEPS {
        let Some(&step) = script.0.split_off_first() else { break };
        let (index, scale) = (usize::from(step >> 4 & 1), usize::from(step >> 5));
        let payload = &[step; MAX_BYTES][..[0, 8, 20, 56, 300, 1000, 2500, MAX_BYTES][scale]];
        let result = match (step & 15, &mut senders[index], &mut receivers[index]) {
            (0..=2, ..) => {
                script.damage(&file, step & 15 == 2);
                Ok(())
            }
            (3..=6, slot @ None, _) => {
                kind.aligned_sender(folder, 8 << (scale % 4)).map(|new| *slot = Some(new))
            }
            (3, Some(sender), _) => sender.try_send(payload),
            (4, Some(sender), _) => sender.with(|sender| sender.send_timeout(&7_u64, Duration::ZERO)),
            (5, Some(Tx::Client(client)), _) => {
                client.try_recv::<Untyped>().map(|(_, reply)| read(reply.bytes()))
            }
            (5 | 6, Some(sender), _) => sender.with(|sender| {
                let mut claim = sender.try_claim_slice::<[u8]>(payload.len())?;
                claim.fill(step);
                claim.commit_first(payload.len() / 2);
                sender.check()
            }),
            (7..=11, _, slot @ None) => {
                let kind = if kind == Kind::Lossy && scale % 2 == 1 { Kind::Broadcast } else { kind };
                kind.receiver(folder).map(|new| *slot = Some(new))
            }
            (7, _, Some(receiver)) => receiver.try_read(read),
            (8 | 9, _, Some(receiver)) => receive_any(receiver, payload),
            (10, _, Some(receiver)) => receiver.try_keep().map(|message| held.push(message)),
            (11, _, Some(receiver)) => {
                black_box(receiver.selectable().is_ready());
                receiver.selectable().pollable().map(drop)
            }
            (other, sender, receiver) => {
                match other {
                    12 => *sender = None,
                    13 => *receiver = None,
                    _ if held.is_empty() => {}
                    14 => held.swap_remove(scale % held.len()).release(),
                    _ => read(&held.swap_remove(scale % held.len())),
                }
                Ok(())
            }
        };
        black_box(result.err().map(|error| error.to_string()));
    }
}
