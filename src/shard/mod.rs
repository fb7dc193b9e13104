//! Tables of numbers in shared memory, and the shard processes that apply updates to them.
//!
//! For a parameter server, create a [`Table`], start its shards with a [`Supervisor`], and push through a [`Worker`].

mod apply;
mod bags;
mod builder;
mod change;
mod checkpoint;
mod connection;
mod cut;
mod exchange;
mod fill;
mod handler;
mod inbox;
mod init;
mod keys;
pub(crate) mod layout;
mod manifest;
mod member;
mod numbering;
mod outgoing;
mod parts;
mod pooling;
mod pull;
mod push;
mod routes;
mod rows;
mod serve;
mod shared;
mod source;
pub(crate) mod spec;
mod split;
mod supervisor;
mod table;
mod undo;
mod worker;

pub use bags::Bags;
pub use builder::TableBuilder;
pub use exchange::Exchange;
pub use handler::{Handler, Handlers};
pub use init::Init;
pub use push::Update;
pub use rows::Rows;
pub use serve::Shard;
pub use spec::TableSpec;
pub use split::Split;
pub use supervisor::{Supervisor, SupervisorBuilder, serve_if_child};
pub use table::Table;
pub use worker::Worker;

pub use crate::kernel::Optimizer;
pub use crate::kernel::precision::Precision;
