//! Recordings of a queue or a broadcast: making one, reading it, replaying it, and catching up from it.
//!
//! ```
//! use ringshard::recording::{Entry, Recorder, Recording};
//!
//! # let folder = tempfile::tempdir()?;
//! let mut sender = ringshard::Broadcast::named("doc-recording").sender()?;
//! let mut recorder = Recorder::named("doc-recording").attach(&folder)?;
//! sender.send(&9.5_f64)?;
//! drop(sender);
//! recorder.run()?; // as a rule in a process of its own
//!
//! let mut recording = Recording::open(&folder)?;
//! let Some(Entry::Message(message)) = recording.read()? else { panic!() };
//! assert_eq!((message.sequence, *message.get::<f64>()?), (0, 9.5));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocks;
mod builder;
mod catch_up;
mod entry;
mod folder;
mod layout;
mod reader;
mod recorder;
mod replay;
mod writer;

pub use builder::RecorderBuilder;
pub use entry::{Damage, Entry, Gap, Recorded, RecordedType};
pub use reader::{Recording, Summary};
pub use recorder::Recorder;
pub use replay::Replay;
