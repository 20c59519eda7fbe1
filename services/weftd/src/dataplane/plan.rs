//! How the file's listeners or peers differ from the stored ones.

use std::collections::{BTreeMap, HashSet};

use weft_base::{
    events::{Event, EventKind},
    settings::Placed,
    store::Change,
};

use super::{
    reconciler::Problem,
    table::{Record, Stored},
};

#[derive(Default)]
pub(crate) struct Plan<R> {
    put: Vec<Stored<R>>,
    delete: Vec<String>,
    events: Vec<Event>,
    /// What must stop running, before `wanted` starts.
    pub(crate) close: Vec<String>,
    /// Everything that should run, changed or not.
    pub(crate) wanted: Vec<Stored<R>>,
    pub(crate) problems: Vec<Problem>,
}

impl<R: Record> Plan<R> {
    /// Calls `declare` with each item of the file whose name the API has not taken, and its stored form.
    pub(crate) fn new<'a, S: 'a>(
        file: impl Iterator<Item = (&'a String, &'a Placed<S>)>,
        stored: Vec<Stored<R>>,
        name_taken: EventKind,
        deleted: EventKind,
        declare: fn(&mut Self, &Placed<S>, Option<Stored<R>>),
    ) -> Self {
        let (declared, created): (Vec<_>, Vec<_>) =
            stored.into_iter().partition(|it| it.record.is_declared());
        let taken: HashSet<_> = created.iter().map(|it| it.record.name().to_owned()).collect();
        let mut declared: BTreeMap<_, _> =
            declared.into_iter().map(|it| (it.record.name().to_owned(), it)).collect();
        let mut plan = Self { wanted: created, ..Self::default() };
        for (name, item) in file {
            match taken.contains(name) {
                true => plan.problems.push(Problem::name_taken(name_taken, name, &item.place)),
                false => declare(&mut plan, item, declared.remove(name)),
            }
        }
        for old in declared.into_values().filter(|old| !old.is_absent) {
            plan.remove(old, deleted);
        }
        plan
    }

    /// Stores and runs what the file now declares at `place`.
    pub(crate) fn put(&mut self, new: Stored<R>, kind: EventKind, place: &str, what: &str) {
        let message = format!("from the file ({place}): {what}");
        self.events.push(Event::new(kind, new.record.name(), message));
        self.wanted.push(new.clone());
        self.put.push(new);
    }

    /// Stops `old`, which stays stored if it has overrides.
    fn remove(&mut self, old: Stored<R>, kind: EventKind) {
        let (name, overridden) = (old.record.name().to_owned(), old.record.overridden().join(", "));
        let mut message = "from the file: deleted, since it is no longer there".to_owned();
        if overridden.is_empty() {
            self.delete.push(name.clone());
        } else {
            message += &format!("; what the API set in {overridden} applies again if it returns");
            self.put.push(Stored { is_absent: true, ..old });
        }
        self.events.push(Event::new(kind, &name, message));
        self.close.push(name);
    }

    /// If the commit fails, drops what needed it, so that the unchanged still start on a full disk.
    pub(crate) async fn commit(mut self, change: &Change) -> Self {
        if !self.events.is_empty()
            && let Err(error) = Stored::commit(change, &self.put, &self.delete, &self.events).await
        {
            let changed: HashSet<_> = self.put.iter().map(|it| it.record.name()).collect();
            self.wanted.retain(|it| !changed.contains(it.record.name()));
            self.close.clear();
            self.problems.push(Problem::failed(&error.into()));
        }
        self
    }
}
