//! A client of weftd: dialling, TLS, host lists and fan-out. It links no RDMA library.
//!
//! This asks 128 daemons for their status, 64 at a time:
//!
//! ```no_run
//! use std::{num::NonZeroUsize, time::Duration};
//!
//! use weft_client::{Daemon, FanOut, rpc, targets};
//! use weft_proto::v1::GetNodeRequest;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let targets = targets::parse("gpu[001-128]")?;
//! let fan_out =
//!     FanOut { concurrency: NonZeroUsize::try_from(64)?, timeout: Duration::from_secs(60) };
//! let status = |server| async move {
//!     let daemon = Daemon::connect(Some(server), None).await?;
//!     rpc::answer(daemon.node().get_node(GetNodeRequest {})).await
//! };
//! let results = fan_out.run(targets.iter().map(|it| status(it.server.clone())), |_| {}).await;
//! for (target, result) in targets.iter().zip(results) {
//!     println!("{}: {result:?}", target.name);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! weftd shares the modules that read and write text for people, so that a host list, a size or a
//! duration means the same in a flag and in a setting.

mod daemon;
mod error;
pub mod facts;
mod fan_out;
pub mod host;
pub mod hostfile;
pub mod hostlist;
pub mod rpc;
mod server;
pub mod socket;
pub mod spelling;
pub mod targets;
pub mod text;
pub mod text_file;
pub mod time;
pub mod tls;
pub mod usage;

pub use self::{
    daemon::Daemon,
    error::{DialError, Error, Result},
    fan_out::FanOut,
    server::{AddressError, DEFAULT_PORT, Server},
};
