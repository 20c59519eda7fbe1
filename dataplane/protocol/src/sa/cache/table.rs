//! The cached paths: indexed by LID and by GID, ordered by age, and evicted when the cache is full.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Instant,
};

use hashbrown::HashTable;
use slab::Slab;

use super::key::{Class, Key};
use crate::sa::{Destination, Gid, Lid, PathRecord};

/// An entry's index, which is stable for as long as the entry exists.
pub(super) type EntryId = u32;

/// How far an entry is trusted, most trusted first. All but `Fresh` are checked before they are
/// served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Freshness {
    Fresh,
    /// Too old, or from before a restart or a change of subnet manager. It is served as stale if
    /// its check is slow.
    Due,
    /// A connection over it failed. It is served as stale only once its check has failed.
    Suspect,
    /// The SA has given another path for its LID or its GID. It is never served unchecked.
    Contradicted,
}

pub(super) struct Entry {
    pub class: Class,
    pub path: PathRecord,
    /// When the query that last gave this path was sent.
    pub checked: Instant,
    pub freshness: Freshness,
    /// While it is fresh, its neighbours in the ring of fresh entries.
    older: EntryId,
    newer: EntryId,
    asked_by_lid: bool,
    /// The clock algorithm's reference bit: the next eviction pass skips this entry.
    used: bool,
}

impl Entry {
    /// The key that it was requested with, which its checks use too.
    pub(super) fn key(&self) -> Key {
        self.key_by(self.asked_by_lid)
    }

    fn key_by(&self, lid: bool) -> Key {
        let destination = match lid {
            true => Destination::Lid(self.path.destination_lid),
            false => Destination::Gid(self.path.destination_gid),
        };
        Key { class: self.class, destination }
    }
}

/// One destination's paths, in all classes.
#[derive(Clone, Copy, Default)]
pub(super) struct Host {
    pub paths: u32,
    /// The LID of the most recently added path.
    pub lid: Lid,
}

/// The indexes hold entry ids instead of keys, which halves the memory that a path takes.
#[derive(Default)]
pub(super) struct Table {
    entries: Slab<Entry>,
    /// By GID, and by LID.
    indexes: [HashTable<EntryId>; 2],
    hasher: RandomState,
    /// The number of entries in each class. A host's paths are found by trying every class, without
    /// another index.
    classes: HashMap<Class, u32>,
    hosts: HashMap<Gid, Host>,
    /// The ring is linked through the entries, since a tree would add a fifth to their memory.
    oldest_fresh: Option<EntryId>,
    fresh_count: usize,
    eviction_hand: usize,
    version: u64,
}

fn is_lid(key: &Key) -> bool {
    matches!(key.destination, Destination::Lid(_))
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn due(&self) -> usize {
        self.len() - self.fresh_count
    }

    /// Changes when an entry is added or removed.
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn find(&self, key: &Key) -> Option<EntryId> {
        let lid = is_lid(key);
        let matches = |&entry_id: &EntryId| self.get(entry_id).key_by(lid) == *key;
        self.indexes[usize::from(lid)].find(self.hasher.hash_one(key), matches).copied()
    }

    pub(super) fn find_in_every_class(&self, destination: Destination) -> Vec<EntryId> {
        self.classes.keys().filter_map(|&class| self.find(&Key { class, destination })).collect()
    }

    pub(super) fn host(&self, gid: Gid) -> Option<Host> {
        self.hosts.get(&gid).copied()
    }

    pub(super) fn get(&self, entry_id: EntryId) -> &Entry {
        &self.entries[entry_id as usize]
    }

    pub(super) fn iter_from(&self, start: EntryId) -> impl Iterator<Item = (EntryId, &Entry)> {
        (start as usize..self.entries.capacity())
            .filter_map(|entry_id| Some((entry_id as EntryId, self.entries.get(entry_id)?)))
    }

    /// The entry that has been fresh for longest.
    pub(super) fn first_fresh(&self) -> Option<EntryId> {
        self.oldest_fresh
    }

    /// Adds a path whose `key` is not in the table. If another entry already has the path's other
    /// address, that entry keeps it and is returned.
    pub(super) fn insert(
        &mut self,
        key: Key,
        path: PathRecord,
        checked: Instant,
        freshness: Freshness,
    ) -> Option<EntryId> {
        let (class, asked_by_lid, (older, newer, used)) = (key.class, is_lid(&key), (0, 0, false));
        let entry = Entry { class, path, checked, freshness, older, newer, asked_by_lid, used };
        let entry_id = self.entries.insert(entry) as EntryId;
        self.link_if_fresh(entry_id);
        self.version += 1;
        *self.classes.entry(class).or_default() += 1;
        let host = self.hosts.entry(path.destination_gid).or_default();
        *host = Host { paths: host.paths + 1, lid: path.destination_lid };
        self.index(&key, entry_id);
        let counterpart = key.counterpart(&path)?;
        self.find(&counterpart).or_else(|| {
            self.index(&counterpart, entry_id);
            None
        })
    }

    pub(super) fn remove(&mut self, entry_id: EntryId) {
        self.unlink_if_fresh(entry_id);
        let entry = self.entries.remove(entry_id as usize);
        self.version += 1;
        if let Some(paths) = self.classes.get_mut(&entry.class) {
            *paths -= 1;
            if *paths == 0 {
                self.classes.remove(&entry.class);
            }
        }
        if let Some(host) = self.hosts.get_mut(&entry.path.destination_gid) {
            host.paths -= 1;
            if host.paths == 0 {
                self.hosts.remove(&entry.path.destination_gid);
            }
        }
        for lid in [false, true] {
            let hash = self.hasher.hash_one(entry.key_by(lid));
            if let Ok(found) = self.indexes[usize::from(lid)].find_entry(hash, |&at| at == entry_id)
            {
                found.remove();
            }
        }
    }

    /// Returns how many it removed.
    pub(super) fn remove_if(&mut self, mut condition: impl FnMut(&Entry) -> bool) -> usize {
        let matching = self.iter_from(0).filter(|(_, entry)| condition(entry));
        let matching: Vec<_> = matching.map(|(entry_id, _)| entry_id).collect();
        if matching.len() == self.len() {
            // Replacing the table is faster, and frees its memory.
            let version = self.version + matching.len() as u64;
            *self = Self { version, ..Self::default() };
        } else {
            matching.iter().for_each(|&entry_id| self.remove(entry_id));
        }
        matching.len()
    }

    /// Removes one entry that has not been used since the hand last passed it (the clock algorithm),
    /// so that a sweep of one-off lookups does not push out the paths that jobs keep using.
    pub(super) fn evict(&mut self) {
        while !self.entries.is_empty() {
            let entry_id = self.eviction_hand % self.entries.capacity();
            self.eviction_hand = entry_id + 1;
            match self.entries.get_mut(entry_id) {
                Some(entry) if entry.used => entry.used = false,
                Some(_) => return self.remove(entry_id as EntryId),
                None => {}
            }
        }
    }

    pub(super) fn mark_used(&mut self, entry_id: EntryId) {
        self.entries[entry_id as usize].used = true;
    }

    pub(super) fn confirm(&mut self, entry_id: EntryId, checked: Instant, freshness: Freshness) {
        self.unlink_if_fresh(entry_id);
        let entry = &mut self.entries[entry_id as usize];
        (entry.checked, entry.freshness) = (checked, freshness);
        self.link_if_fresh(entry_id);
    }

    /// Lowers an entry's freshness, unless it is lower already.
    pub(super) fn demote(&mut self, entry_id: EntryId, freshness: Freshness) {
        if freshness > self.get(entry_id).freshness {
            self.unlink_if_fresh(entry_id);
            self.entries[entry_id as usize].freshness = freshness;
        }
    }

    pub(super) fn make_all_due(&mut self) {
        while let Some(entry_id) = self.oldest_fresh {
            self.demote(entry_id, Freshness::Due);
        }
    }

    /// Makes it the newest.
    fn link_if_fresh(&mut self, entry_id: EntryId) {
        if self.get(entry_id).freshness != Freshness::Fresh {
            return;
        }
        let newest = self.oldest_fresh.map_or(entry_id, |oldest| self.get(oldest).older);
        let oldest = *self.oldest_fresh.get_or_insert(entry_id);
        self.join(newest, entry_id);
        self.join(entry_id, oldest);
        self.fresh_count += 1;
    }

    fn unlink_if_fresh(&mut self, entry_id: EntryId) {
        let &Entry { freshness: Freshness::Fresh, older, newer, .. } = self.get(entry_id) else {
            return;
        };
        self.join(older, newer);
        self.fresh_count -= 1;
        if self.oldest_fresh == Some(entry_id) {
            self.oldest_fresh = (newer != entry_id).then_some(newer);
        }
    }

    fn join(&mut self, older: EntryId, newer: EntryId) {
        self.entries[older as usize].newer = newer;
        self.entries[newer as usize].older = older;
    }

    /// Indexes the entry under `key`, which must be one of its two keys and not yet in the table.
    pub(super) fn index(&mut self, key: &Key, entry_id: EntryId) {
        let (lid, entries, hasher) = (is_lid(key), &self.entries, &self.hasher);
        let rehash = |&entry_id: &EntryId| hasher.hash_one(entries[entry_id as usize].key_by(lid));
        self.indexes[usize::from(lid)].insert_unique(hasher.hash_one(key), entry_id, rehash);
    }
}
