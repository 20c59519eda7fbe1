//! Registering, granting and releasing regions.

use std::{collections::BTreeMap, io, rc::Rc, time::SystemTime};

use weft_protocol::endpoint::memory::{self, Domain, Grant};

use super::Engine;
use crate::{
    Atomics, Direction, Error, Grantee, Protocol, Region, RegionInfo, RegionOptions, Rights,
    error::Result,
    options::validate_name,
    region::{Granted, Registered},
    transport::device_names,
};

/// Limit (Regions): Regions.
/// Past it: `LIMIT_REACHED`
const MAX_REGIONS: usize = 4096;
/// Of all regions together: four for each connection that a node may have by default.
///
/// Limit (Regions): Grants, on all regions.
/// Past it: `LIMIT_REACHED`
const MAX_GRANTS: usize = 262_144;

/// The regions that one grantee's peers may reach. A connection's domain is fixed when it is
/// admitted, so no later change of keys opens a region to a client that proved none.
#[derive(Clone)]
pub(super) struct Domains {
    all: Domain,
    /// A listener's public grants, for its clients that prove no cluster key.
    public: Option<Domain>,
}

impl Domains {
    pub(super) fn for_listener() -> Self {
        Self { all: Domain::default(), public: Some(Domain::default()) }
    }

    pub(super) fn of_connection(domain: &Domain) -> Self {
        Self { all: domain.clone(), public: None }
    }

    pub(super) fn for_client(&self, proves_key: bool) -> Domain {
        self.public.as_ref().filter(|_| !proves_key).unwrap_or(&self.all).clone()
    }
}

pub(super) struct Regions {
    by_name: BTreeMap<String, Region>,
    max_bytes: u64,
    grants: usize,
}

impl Regions {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self { by_name: BTreeMap::new(), max_bytes, grants: 0 }
    }

    pub(super) fn count(&self) -> usize {
        self.by_name.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.by_name.values().map(|region| region.0.memory.size() as u64).sum()
    }
}

impl Engine {
    pub(crate) fn register(&mut self, options: RegionOptions) -> Result<Region> {
        let RegionOptions { name, len, atomics } = options;
        validate_name(&name)?;
        if len == 0 {
            return Err(Error::invalid("len", "must be above 0"));
        }
        let atomics = if atomics == Atomics::Auto { Atomics::choose()? } else { atomics };
        let atomic_device = match atomics {
            Atomics::Auto | Atomics::Cpu => None,
            Atomics::Device(device) if device_names()?.contains(&device) => Some(device),
            Atomics::Device(device) => {
                return Err(Error::invalid(
                    "atomics",
                    format!("names {device:?}, which is no RDMA device of this node"),
                ));
            }
        };
        let regions = &mut self.regions;
        if regions.by_name.contains_key(&name) {
            return Err(Error::RegionExists(name));
        }
        if regions.count() >= MAX_REGIONS {
            return Err(Error::Limit { what: "regions", limit: MAX_REGIONS });
        }
        let free = regions.max_bytes - regions.bytes();
        if len as u64 > free {
            return Err(Error::RegionMemory { free, limit: regions.max_bytes });
        }
        let memory = memory::Region::new(name.clone(), len, atomic_device)
            .ok_or(io::Error::from(io::ErrorKind::OutOfMemory))?;
        let registered = Registered {
            memory: memory.into(),
            grants: Default::default(),
            created: SystemTime::now(),
        };
        Ok(regions.by_name.entry(name).or_insert(Region(Rc::new(registered))).clone())
    }

    pub(crate) fn region(&self, name: &str) -> Result<Region> {
        self.regions.by_name.get(name).cloned().ok_or_else(|| Error::UnknownRegion(name.into()))
    }

    pub(crate) fn regions(&self) -> Vec<RegionInfo> {
        self.regions.by_name.values().map(Region::info).collect()
    }

    pub(crate) fn grant(
        &mut self,
        name: &str,
        grantee: &Grantee,
        rights: Rights,
        is_public: bool,
    ) -> Result<RegionInfo> {
        let (region, domains) = (self.region(name)?, self.domains_of(grantee)?);
        let earlier = region.0.grants.borrow().get(grantee).copied();
        match grantee {
            _ if rights == Rights::NONE => {}
            Grantee::Connection(_) if is_public => {
                return Err(Error::invalid("grantee", "of a public grant must be a listener"));
            }
            // Clients that proved a key before it was removed may still be connected.
            Grantee::Listener(_) if earlier.is_some_and(|earlier| !earlier.is_public) => {}
            Grantee::Listener(listener) if !is_public && self.authentication.keys.is_empty() => {
                return Err(Error::GrantNeedsKey(listener.clone()));
            }
            _ => {}
        }
        let granted = Granted { rights, is_public };
        if earlier == Some(granted) {
            return Ok(region.info());
        }
        self.revoke(name, grantee, &domains);
        if rights != Rights::NONE {
            if self.regions.grants >= MAX_GRANTS {
                return Err(Error::Limit { what: "grants", limit: MAX_GRANTS });
            }
            for domain in domains.public.iter().filter(|_| is_public).chain([&domains.all]) {
                domain.grant(Grant { region: region.0.memory.clone(), rights });
            }
            region.0.grants.borrow_mut().insert(grantee.clone(), granted);
            self.regions.grants += 1;
        }
        Ok(region.info())
    }

    pub(crate) fn release_region(&mut self, name: &str) -> Result<RegionInfo> {
        let last = self.region(name)?.info();
        for (grantee, _) in &last.grants {
            let domains = self.domains_of(grantee)?;
            self.revoke(name, grantee, &domains);
        }
        self.regions.by_name.remove(name);
        Ok(last)
    }

    /// Revokes every grant of a listener or a connection that is ending.
    pub(super) fn revoke_all(&mut self, grantee: &Grantee, domains: &Domains) {
        domains.all.regions().iter().for_each(|name| self.revoke(name, grantee, domains));
    }

    fn revoke(&mut self, name: &str, grantee: &Grantee, domains: &Domains) {
        for domain in domains.public.iter().chain([&domains.all]) {
            domain.revoke(name);
            self.stacks.revoke(domain, name);
        }
        if let Some(region) = self.regions.by_name.get(name)
            && region.0.grants.borrow_mut().remove(grantee).is_some()
        {
            self.regions.grants -= 1;
        }
    }

    fn domains_of(&self, grantee: &Grantee) -> Result<Domains> {
        let (protocol, domains) = match grantee {
            Grantee::Listener(name) => self
                .find_listener(name)
                .map(|listener| (listener.protocol, listener.domains.clone()))?,
            Grantee::Connection(id) => {
                let connection = self.connection(*id).ok_or(Error::UnknownConnection(*id))?;
                let entry = connection.0.entry();
                if entry.origin.direction() == Direction::Incoming {
                    return Err(Error::invalid(
                        "grantee",
                        "is an incoming connection, which has its listener's grants",
                    ));
                }
                let domains = Domains::of_connection(entry.endpoint.domain());
                entry.end().map_or(Ok((entry.origin.protocol, domains)), Err)?
            }
        };
        match protocol {
            Protocol::Weft => Ok(domains),
            Protocol::Raw => Err(Error::invalid(
                "grantee",
                "speaks the raw protocol, which has no remote memory",
            )),
        }
    }
}
