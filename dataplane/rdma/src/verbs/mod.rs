//! Classic verbs. A child holds its parent, so teardown happens in order, and a posted buffer
//! belongs to the completion queue until the device is done with it.

mod buffer;
mod completion;
mod device;
mod port_events;
mod ports;
mod queue_pair;
mod shared_queue;

pub use buffer::{Buffer, BufferPool};
pub use completion::{Completion, CompletionQueue, Status, WorkKind};
pub(crate) use device::name_of;
pub use device::{AsyncEvent, Device, ProtectionDomain};
pub use port_events::{PortEvent, PortEvents};
pub use ports::{LinkLayer, PortAttributes, ports};
pub use queue_pair::{QueuePair, Receives};
pub use shared_queue::SharedReceiveQueue;
