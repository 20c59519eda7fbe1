use std::fmt;

/// What carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Transport {
    /// rdma_cm and reliable-connected queue pairs, on InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Sockets,
}

impl Transport {
    /// Every transport, the preferred one first.
    pub const ALL: [Self; 2] = [Self::Verbs, Self::Sockets];

    /// `verbs` or `sockets`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Sockets => "sockets",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The protocol between the two ends of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// Tagged messages, with flow control and reasons for rejects.
    #[default]
    Weft,
    /// No header, so that any program can be the peer. Every tag is 0.
    Raw,
}
