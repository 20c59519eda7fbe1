//! The cache key: the fields that make two queries equal.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use crate::sa::{Destination, Gid, Lid, PKey, PathQuery, PathRecord};

/// A port's own addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalPort {
    /// Its first LID, or 0 until a subnet manager gives it one.
    pub lid: Lid,
    /// Its LID mask control: it has 2^`lmc` LIDs.
    pub lmc: u8,
    /// Its GID.
    pub gid: Gid,
    /// Its P_Key table, in order.
    pub pkeys: Arc<[PKey]>,
}

impl LocalPort {
    /// A port with these addresses.
    pub fn new(lid: Lid, lmc: u8, gid: Gid, pkeys: Arc<[PKey]>) -> Self {
        Self { lid, lmc, gid, pkeys }
    }

    /// Whether this is one of the port's LIDs.
    pub fn has_lid(&self, lid: Lid) -> bool {
        let first = |lid: Lid| lid.0 >> self.lmc.min(7);
        self.lid.0 != 0 && first(lid) == first(self.lid)
    }

    /// The port's key for the partition of `pkey`. Full membership is preferred.
    pub fn member_key(&self, pkey: PKey) -> Option<PKey> {
        self.valid_keys().filter(|key| key.partition() == pkey.partition()).max()
    }

    /// The first key in the table, which is ibacm's and IPoIB's default.
    pub fn first_key(&self) -> Option<PKey> {
        self.valid_keys().next()
    }

    pub(super) fn is_source_of(&self, path: &PathRecord) -> bool {
        path.source_gid == self.gid
            && self.has_lid(path.source_lid)
            && self.member_key(path.pkey).is_some()
    }

    fn valid_keys(&self) -> impl Iterator<Item = PKey> {
        self.pkeys.iter().copied().filter(|key| key.partition() != 0)
    }
}

impl PathRecord {
    pub(super) fn is_in_subnet(&self) -> bool {
        self.destination_gid.0[..8] == self.source_gid.0[..8]
    }
}

/// A query without its destination. In each field, 0 means unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    pub partition: u16,
    source_lid: u16,
    qos_class: u16,
    traffic_class: u8,
    service_id: u64,
}

impl Class {
    /// Whether it asks for a QoS or traffic class. Queries with a service id are exempt, because a
    /// job has one for each rank.
    pub(super) fn is_special(&self) -> bool {
        (self.qos_class != 0 || self.traffic_class != 0) && self.service_id == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub class: Class,
    pub destination: Destination,
}

/// Hashes in one call, because the hasher's cost is per call more than per byte.
impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Class { partition, source_lid, qos_class, traffic_class, service_id } = self.class;
        let class = [partition, source_lid, qos_class, traffic_class.into()];
        let class =
            class.iter().fold(u128::from(service_id), |all, &part| all << 16 | u128::from(part));
        let destination = match self.destination {
            Destination::Lid(lid) => lid.0.into(),
            Destination::Gid(gid) => u128::from_ne_bytes(gid.0),
        };
        Hash::hash_slice(&[class, destination], hasher);
    }
}

impl Key {
    pub(super) fn new(query: &PathQuery, local: &LocalPort, by_service_id: bool) -> Self {
        let class = Class {
            partition: query.pkey.or_else(|| local.first_key()).map_or(0, PKey::partition),
            source_lid: query.source_lid.filter(|&lid| lid != local.lid).map_or(0, |lid| lid.0),
            qos_class: query.qos_class & 0xfff,
            traffic_class: query.traffic_class,
            service_id: if by_service_id { query.service_id } else { 0 },
        };
        Self { class, destination: query.destination }
    }

    /// The canonical query for this key.
    pub(super) fn query(&self, local: &LocalPort) -> PathQuery {
        let Class { partition, source_lid, qos_class, traffic_class, service_id } = self.class;
        let pkey = (partition != 0).then_some(PKey(partition));
        PathQuery {
            destination: self.destination,
            pkey: pkey.map(|pkey| local.member_key(pkey).unwrap_or(pkey)),
            source_lid: (source_lid != 0).then_some(Lid(source_lid)),
            qos_class,
            traffic_class,
            service_id,
        }
    }

    pub(super) fn leads_to(&self, path: &PathRecord) -> bool {
        match self.destination {
            Destination::Lid(lid) => lid == path.destination_lid,
            Destination::Gid(gid) => gid == path.destination_gid,
        }
    }

    /// The key for the same path by its other address: GID for LID, or LID for GID. A path out of
    /// the subnet has none, because its LID is a router's.
    pub(super) fn counterpart(&self, path: &PathRecord) -> Option<Self> {
        let destination = match self.destination {
            Destination::Lid(_) => Destination::Gid(path.destination_gid),
            Destination::Gid(_) => Destination::Lid(path.destination_lid),
        };
        path.is_in_subnet().then_some(Self { class: self.class, destination })
    }
}
