//! Workers, their coordinator, and the calls between them.
//!
//! It knows who is there and how to reach them. What runs where is the engine's matter.

mod coordinator;
mod copies;
mod heartbeat;
mod leader;
mod principal;
mod relay;
mod token;
mod transport;
mod warehouse;
mod worker;

pub use coordinator::{Coordinator, NodeStatus};
pub use heartbeat::Heartbeat;
pub use leader::Leader;
pub use token::Token;
pub use warehouse::Warehouse;
pub use worker::{Worker, WorkerOptions};
