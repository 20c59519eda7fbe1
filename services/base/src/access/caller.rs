//! Who is at the other end of a connection.

use std::{
    fmt::{self, Display},
    net::SocketAddr,
    sync::Arc,
    time::SystemTime,
};

use super::{Permission, Settings, accounts::LocalUser, grants::Grantee, tls::CertifiedClient};
use crate::audit::Who;

pub enum Caller {
    /// On a unix socket, or on loopback without TLS.
    Local(LocalUser),
    Certified(CertifiedClient),
    /// Allowed by `grpc.allow_insecure_remote`, or for the page by `http.allow_insecure_remote`.
    Insecure(SocketAddr),
    /// On loopback, from a socket that the kernel does not know.
    Unknown(SocketAddr),
}

tokio::task_local! {
    pub(crate) static CALLER: Arc<Caller>;
}

/// Who made the call that is being answered.
pub fn current() -> Option<Arc<Caller>> {
    CALLER.try_get().ok()
}

impl Caller {
    pub(crate) fn has_everything(&self) -> bool {
        matches!(self, Self::Local(user) if user.is_privileged)
    }

    pub(crate) fn has(&self, permission: Permission, settings: &Settings) -> bool {
        let is_caller = |grantee: &Grantee| match (self, grantee) {
            (Self::Local(user), Grantee::User(uid)) => user.uid == *uid,
            (Self::Local(user), Grantee::Group(gid)) => user.groups.contains(gid),
            (Self::Certified(client), Grantee::Certificate(name)) => client.is_called(name),
            _ => false,
        };
        match self {
            Self::Insecure(_) => settings.access_insecure_remote.value.contains(&permission),
            _ => self.has_everything() || settings.grantees(permission).iter().any(is_caller),
        }
    }

    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        match self {
            Self::Certified(client) => Some(client.expiry),
            _ => None,
        }
    }

    /// The caller's name as a grant spells it, such as `uid:1000`.
    pub fn name(&self) -> String {
        match self {
            Self::Local(user) => format!("uid:{}", user.uid),
            Self::Certified(client) => format!("cert:{}", client.name()),
            Self::Insecure(_) | Self::Unknown(_) => "anonymous".into(),
        }
    }

    pub(crate) fn audited(&self) -> Who {
        Who { name: self.name(), origin: self.origin() }
    }

    /// Details of the caller, such as `alice, pid 7` or an address.
    pub fn origin(&self) -> String {
        match self {
            Self::Local(user) => {
                let place = user.pid.map(|pid| format!("pid {pid}"));
                user.name.iter().cloned().chain(place).collect::<Vec<_>>().join(", ")
            }
            Self::Certified(CertifiedClient { address, .. })
            | Self::Insecure(address)
            | Self::Unknown(address) => address.to_string(),
        }
    }
}

impl Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin().as_str() {
            "" => f.write_str(&self.name()),
            origin => write!(f, "{} ({origin})", self.name()),
        }
    }
}
