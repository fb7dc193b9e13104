//! A served table's rows: a physical redo log for each shard, seqlocks for readers, and a gate for checkpoints.
//!
//! **Commit.** A shard computes new rows in its log, with six words of metadata, in which its caller notes how far it has got. One store
//! commits both. It then makes the rows' seqlock versions odd, copies the rows out, makes the versions even, and marks
//! the log as copied. The log holds results, so copying it out twice does no harm.
//!
//! **Read.** A reader copies a row between two loads of its version, and repeats if they differ. While the version is
//! odd it takes the row from the log, which is whole and stays so until the version changes. So no reader waits for a
//! shard.
//!
//! | word | written by |
//! |---|---|
//! | a log, its commit word, and the rows and versions of its shard | that shard |
//! | a worker's pushing flag | that worker |
//!
//! A segment may have several arrays of rows, and a commit changes one of them. Rows share versions, even across
//! arrays, but only rows of one shard. A version is twice the number of the last commit that changed one
//! of its rows, plus one while that is copied out. Metadata alternates between two places, so the last commit's stays
//! whole.
//!
//! **Invariant.** The rows and the metadata are those of one commit, once the log is copied out. A read gives one
//! commit's version of the row.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | the commit word, in `seal` | `Store::commit_word` | the log and the metadata |
//! | an odd version | the first load in `Store::read` | the log |
//! | an even version | the same | the rows |
//! | the fences in `copy_out` | the fence in `Store::read` | a changed version, to whoever copied a later byte |
//! | the commit word, in `copy_out` | `Store::commit_word` | the rows |
//!
//! | the shard is killed | its successor |
//! |---|---|
//! | before the commit | finds the last commit's metadata, and applies the message again |
//! | after it, and before the log is marked as copied | copies the log out again, and resumes after the message |
//!
//! The checkpoint gate, and the index of a keyed table, are stated in their own files.

pub(crate) mod gate;
#[cfg(not(loom))]
pub(crate) mod index;
pub(crate) mod layout;
mod log;
#[cfg(all(test, loom))]
mod loom;
mod store;

pub(crate) use log::RedoLog;
pub(crate) use store::Store;
