//! RDMA listeners, connections, subnet-administrator queries and messaging, as a library.
//!
//! A [`Worker`] is a thread that owns listeners, connections and peers. Code that runs on it gets a
//! [`Node`], whose calls take no lock and cross no channel. [`sa`] has a thread of its own.
//!
//! ```
//! use weft::{ConnectOptions, ListenerOptions, TagFilter, Worker, WorkerConfig};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let worker = Worker::start(WorkerConfig::default())?;
//! let echoed = worker.run(|node| async move {
//!     let mut options = ListenerOptions::new("echo", "127.0.0.1:0".parse()?);
//!     options.echo = true;
//!     let listener = node.listen(options)?;
//!
//!     // The connection takes operations at once, and holds them until it is established.
//!     let connection = node.connect(ConnectOptions::new(listener.address))?;
//!     connection.send(7, "hello").await?;
//!     let message = connection.receive(TagFilter::ANY).await?;
//!     connection.close().await;
//!     Ok::<_, weft::Error>(message)
//! });
//! assert_eq!(echoed.await??.payload, "hello");
//! # Ok(())
//! # }
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | Send and receive, flush and close | [`Connection`] |
//! | Let peers reach this node's memory | [`Region`] |
//! | Put, get and atomics | [`RemoteRegion`] |
//! | Take active messages | [`Handler`] |
//! | Watch or override a connection's operations | [`Connection::add_proxy`] |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod acm;
mod address;
mod authentication;
mod busy_poll;
mod connection;
mod engine;
mod error;
mod event;
mod handler;
mod helpers;
mod info;
pub mod messaging;
mod node;
mod options;
mod pending;
mod ports;
mod region;
mod remote;
pub mod sa;
mod stats;
mod timing;
mod transport;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::{Address, InvalidAddress};
pub use authentication::Authentication;
pub use bytes::Bytes;
pub use connection::{Claim, Connection};
pub use error::{BindError, BindErrorKind, Error};
pub use event::{Event, Events, Missed};
pub use handler::{ActiveMessage, Handler};
pub use helpers::Helper;
pub use info::{Binding, BindingState, ConnectionInfo, Direction, ListenerInfo, Mtus, RequestInfo};
pub use ipnet::IpNet;
pub use node::Node;
pub use options::{ConnectOptions, ConnectionFilter, ListenerOptions};
pub use pending::{Pending, Sending};
pub use ports::{LinkLayer, Port, ports};
pub use region::{Atomics, Grantee, Region, RegionInfo, RegionOptions};
pub use remote::{RemoteRegion, Word};
pub use stats::{Stats, TransportStats};
pub use timing::Timing;
pub use transport::sockets::descriptors::OutOfDescriptors;
pub use weft_protocol::Histogram;
pub use weft_protocol::{
    Id, InvalidId, InvalidPortName, PortName, Protocol, QpNumber, TraceContext, Transport,
    endpoint::{
        End, EndCause, MAX_ACTIVE_MESSAGE, MAX_MESSAGE, Message, Operation, OperationId,
        OperationKind, Output, Payload, Proxy, ProxyId, State, Step, StepKind, TagFilter,
        TransferCounters, TransferError, Verdict,
        memory::{Atomic, Denial, RemoteRegionInfo, Rights, Width},
    },
    handshake::{RejectCause, Rejection},
    listener::{InvalidRules, Outcome, Policy, RequestCounters, Rules},
};
pub use worker::{PollMode, Worker, WorkerConfig};

/// Locks a mutex even if it is poisoned, so that one caller's panic does not stop all the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
