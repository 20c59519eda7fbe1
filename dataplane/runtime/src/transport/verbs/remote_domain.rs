use std::{
    cell::RefCell,
    collections::HashMap,
    mem,
    rc::Rc,
    sync::{Arc, Mutex},
};

use weft_protocol::endpoint::memory::{Domain, Grant};
use weft_rdma::{
    Error,
    verbs::{
        Background, Device, Pinned, ProtectionDomain, RemoteAddress, RemoteRights, SharedWords,
    },
};

use super::routes::Reporter;
use crate::lock;

/// The thread that registers a device's regions. The kernel takes the longer, the larger a region is.
pub(super) struct Registrar {
    thread: Background,
    reporter: Reporter,
}

impl Registrar {
    pub(super) fn new(reporter: Reporter) -> Self {
        Self { thread: Background::named("weft-regions"), reporter }
    }
}

/// The registrar holds its lock while it registers.
enum Registration {
    Queued,
    Done(Pinned<SharedWords>),
    Failed(Error),
    Withdrawn,
}

/// The memory that one domain's peers can access through one device. Its protection domain holds
/// nothing else, and exists only while one of those peers uses it.
pub(super) struct RemoteDomain {
    pub(super) domain: Domain,
    pub(super) protection: Arc<ProtectionDomain>,
    regions: RefCell<HashMap<String, Arc<Mutex<Registration>>>>,
    registrar: Rc<Registrar>,
}

impl RemoteDomain {
    pub(super) fn new(
        device: &Arc<Device>,
        registrar: Rc<Registrar>,
        domain: Domain,
    ) -> Result<Self, Error> {
        let protection = ProtectionDomain::new(device)?;
        Ok(Self { domain, protection, regions: RefCell::default(), registrar })
    }

    /// `None` until the region is registered. The worker is then woken.
    pub(super) fn register(
        &self,
        grant: &Grant,
        serves_atomics: bool,
    ) -> Result<Option<RemoteAddress>, Error> {
        let (name, mut regions) = (grant.region.name(), self.regions.borrow_mut());
        let shared =
            regions.entry(name.into()).or_insert_with(|| self.begin(grant, serves_atomics)).clone();
        let Ok(mut registration) = shared.try_lock() else { return Ok(None) };
        match mem::replace(&mut *registration, Registration::Withdrawn) {
            Registration::Failed(error) => {
                regions.remove(name);
                return Err(error);
            }
            other => *registration = other,
        }
        Ok(match &*registration {
            Registration::Done(pinned) => Some(pinned.remote_address()),
            _ => None,
        })
    }

    /// Once this returns, the device refuses the region's key. So it waits for a registration that is
    /// under way.
    pub(super) fn revoke(&self, region: &str) {
        if let Some(registration) = self.regions.borrow_mut().remove(region) {
            *lock(&registration) = Registration::Withdrawn;
        }
    }

    fn begin(
        &self,
        Grant { region, rights }: &Grant,
        has_atomics: bool,
    ) -> Arc<Mutex<Registration>> {
        let rights = RemoteRights {
            read: rights.read,
            write: rights.write,
            atomic: rights.atomic && has_atomics,
        };
        let (protection, words, len) =
            (self.protection.clone(), region.words().clone(), region.size());
        let shared = Arc::new(Mutex::new(Registration::Queued));
        let (result, reporter) = (shared.clone(), self.registrar.reporter.clone());
        self.registrar.thread.run(move || {
            let mut registration = lock(&result);
            if let Registration::Queued = *registration {
                *registration = Pinned::shared(&protection, words, len, rights)
                    .map_or_else(Registration::Failed, Registration::Done);
            }
            drop(registration);
            reporter.wake();
        });
        shared
    }
}

impl Drop for RemoteDomain {
    /// Every lane into it has been stopped, so nothing can reach its regions until they are
    /// deregistered.
    fn drop(&mut self) {
        let regions = self.regions.take();
        if !regions.is_empty() {
            self.registrar.thread.run(move || drop(regions));
        }
    }
}
