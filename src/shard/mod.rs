//! Tables of numbers in shared memory, and the shard processes that apply updates to them.
//!
//! For a parameter server, create a [`Table`], start its shards with a [`Supervisor`], and push through a [`Worker`].

mod builder;
mod checkpoint;
mod connection;
mod exchange;
mod handler;
mod inbox;
mod init;
pub(crate) mod layout;
mod parts;
mod push;
mod rows;
mod serve;
mod shared;
mod source;
mod split;
mod supervisor;
mod table;
mod worker;

pub use builder::TableBuilder;
pub use exchange::Exchange;
pub use handler::{Handler, Handlers};
pub use init::Init;
pub use push::Update;
pub use rows::Rows;
pub use serve::Shard;
pub use split::Split;
pub use supervisor::{Supervisor, SupervisorBuilder, serve_if_child};
pub use table::Table;
pub use worker::Worker;

pub use crate::kernel::Optimizer;
