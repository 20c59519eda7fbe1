use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use weft_protocol::endpoint::memory::{Domain, Grant};
use weft_rdma::{
    Error,
    verbs::{Device, Pinned, ProtectionDomain, RemoteAddress, RemoteRights, SharedWords},
};

/// The memory that one domain's peers can access through one device. Its protection domain holds
/// nothing else, and exists only while one of those peers uses it.
pub(super) struct RemoteDomain {
    pub(super) domain: Domain,
    pub(super) protection: Arc<ProtectionDomain>,
    regions: RefCell<HashMap<String, Pinned<SharedWords>>>,
}

impl RemoteDomain {
    pub(super) fn new(device: &Arc<Device>, domain: Domain) -> Result<Self, Error> {
        Ok(Self { domain, protection: ProtectionDomain::new(device)?, regions: RefCell::default() })
    }

    pub(super) fn register(
        &self,
        grant: &Grant,
        serves_atomics: bool,
    ) -> Result<RemoteAddress, Error> {
        let Grant { region, rights } = grant;
        let rights = RemoteRights {
            read: rights.read,
            write: rights.write,
            atomic: rights.atomic && serves_atomics,
        };
        Ok(match self.regions.borrow_mut().entry(region.name().into()) {
            Entry::Occupied(registered) => registered.get().remote_address(),
            Entry::Vacant(place) => {
                let pinned = Pinned::shared(
                    &self.protection,
                    region.words().clone(),
                    region.size(),
                    rights,
                )?;
                place.insert(pinned).remote_address()
            }
        })
    }

    /// Once this returns, the device refuses the region's key.
    pub(super) fn revoke(&self, region: &str) {
        self.regions.borrow_mut().remove(region);
    }
}
