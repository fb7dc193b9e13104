//! Withdrawing a request: consensus between a client and its server, by compare-and-swap on one word beside their lane.
//!
//! The requests are a lane's messages (see `spsc`), and a request's id is the position at which it ends. The **gate** has
//! the id of the last request that any server has taken, and a bit that says that a request has been erased. Only a
//! withdrawal brings the client to that word, so taking costs the server no cache miss.
//!
//! | word | written by |
//! |---|---|
//! | a request's header | the client, to commit it; and again, to erase it, which makes it padding |
//! | the gate's id | the server, by compare-and-swap |
//! | the gate's bit | set by the client and cleared by the server, each in one step |
//!
//! To withdraw, the client erases the request and then sets the bit. It has won if the id that it finds is below the
//! request's. To take, the server clears the bit, sees that the request is not erased, and swaps in its id. That fails if
//! the bit has been set again.
//!
//! **Invariant.** No server takes a request after the bit was set for it. So a client that wins is never served, and one that
//! loses is not served a second time. A client loses to a later request too, if it has sent one and the server has got there.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | setting the bit, in `withdraw` | clearing it, in `take` | the erased header |
//!
//! | killed | leaves |
//! |---|---|
//! | the client, before it sets the bit | a request that may be served or not, of which nobody was told |
//! | the server, after it takes a request and before it releases it | an id from which its successor knows a redelivery |

mod gate;
#[cfg(all(test, loom))]
mod loom;

pub(crate) use gate::Gate;
