//! Tries what every job needs, which a sandbox may lack however well its folder looks.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::{Finding, Folder};
use crate::launch::Job;
use crate::{Queue, Result};

impl Folder {
    /// Passes a message through a new segment, and runs `child`, which must end by itself with 0. It works in a subfolder of its
    /// own, so it disturbs nothing. Where this user cannot make one, it tries nothing.
    pub fn rehearse(&self, child: Command) -> Option<Finding> {
        let nearest = self.path().ancestors().find(|folder| folder.is_dir())?;
        let stage = nearest.join(format!(".ringshard-doctor.{}", std::process::id()));
        fs::create_dir(&stage).ok()?;
        let tried = try_in(&stage, child);
        let _ = fs::remove_dir_all(&stage);
        let text = tried.err()?.to_string();
        let (cause, remedy) =
            text.split_once("\n  ").unwrap_or((&text, "docs/deployment.md lists what the host must have"));
        Some(Finding::new("trial-failed", None, format!("a trial run has failed: {cause}"), remedy))
    }
}

fn try_in(folder: &Path, child: Command) -> Result<()> {
    let queue = Queue::named("trial").dir(folder).capacity(4096).max_senders(1);
    let mut receiver = queue.receiver()?;
    queue.sender()?.send(&1_u8)?;
    receiver.try_recv::<u8>()?;
    let mut job = Job::new("doctor", Some(folder))?;
    job.spawn("a child", child)?;
    job.wait(Duration::from_secs(30))?.map_or(Ok(()), |exit| exit.check())
}
