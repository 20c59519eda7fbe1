//! Classic verbs. A child holds its parent, so teardown happens in order, and a posted buffer
//! belongs to the completion queue until the device is done with it.

mod address;
mod background;
mod buffer;
mod completion;
mod datagram;
mod device;
mod disposal;
mod gids;
mod pinned;
mod port_events;
mod ports;
mod queue_pair;
mod send_queue;
mod shared_queue;
mod window;

pub use address::{AddressAttributes, AddressHandle, GlobalRoute};
pub use background::Background;
pub use buffer::{Buffer, BufferPool};
pub use completion::{Completion, CompletionQueue, Status, WorkKind};
pub use datagram::{Datagram, DatagramPort, DatagramQueuePair, MAX_DATAGRAM};
pub use device::{AsyncEvent, Device, ProtectionDomain};
pub(crate) use device::{Listed, name_of};
pub use disposal::Disposal;
pub use gids::{GidEntry, GidKind};
pub use pinned::{Pinned, RemoteAddress, RemoteRights, SharedWords};
pub use port_events::{PortEvent, PortEvents};
pub use ports::{LinkLayer, PortAttributes, ports};
pub use queue_pair::{PairAddress, QueuePair, Receives};
pub use send_queue::{RemoteAtomic, Source};
pub use shared_queue::SharedReceiveQueue;
pub use window::Window;
