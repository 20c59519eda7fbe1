//! Who is asking: a call's credentials, and the names behind them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use nix::unistd::{Uid, User};
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};
use weft::sa::Requester;
use weft_base::access::{Caller, caller};
use weft_proto::v1::SaPort;

/// Limits name lookups, so that a slow directory server cannot block the status.
const NAMING_LIMIT: Duration = Duration::from_secs(2);
/// More than a port lists. At this size the names are cleared, and relearned from later calls.
const REMEMBERED_CALLERS: usize = 4096;

#[derive(Default)]
pub(super) struct Namer {
    /// Held while user names are read, so that lookups which hang take one thread.
    turn: Arc<Mutex<()>>,
    ids: RandomState,
    remote_names: parking_lot::Mutex<HashMap<u32, String>>,
}

impl Namer {
    /// The process, the certificate or the host that opened the call's connection.
    pub(super) fn requester(&self) -> Requester {
        let name = match caller::current().as_deref() {
            Some(Caller::Local(user)) => {
                return Requester::Process { uid: user.uid, pid: user.pid.unwrap_or(0) };
            }
            Some(caller @ Caller::Certified(_)) => caller.name(),
            Some(Caller::Insecure(address)) => address.ip().to_canonical().to_string(),
            Some(Caller::Unknown(_)) | None => return Requester::Anonymous,
        };
        let (id, mut names) = (self.ids.hash_one(&name) as u32, self.remote_names.lock());
        if names.len() >= REMEMBERED_CALLERS {
            names.clear();
        }
        names.insert(id, name);
        Requester::Remote { id }
    }

    /// Empty unless `requester` is remote.
    pub(super) fn remote_name(&self, requester: Requester) -> String {
        let Requester::Remote { id } = requester else { return String::new() };
        self.remote_names.lock().get(&id).cloned().unwrap_or_default()
    }

    /// Fills in the user names of the ports' requesters, if they can be read in time.
    pub(super) async fn name(&self, ports: &mut [SaPort]) {
        let rows = ports.iter_mut().flat_map(|port| &mut port.requesters);
        let (ids, rows): (Vec<_>, Vec<_>) = rows.filter_map(|row| Some((row.uid?, row))).unzip();
        if ids.is_empty() {
            return;
        }
        let read = async {
            let turn = self.turn.clone().lock_owned().await;
            spawn_blocking(move || {
                let _turn = turn;
                read_names(ids)
            })
            .await
        };
        if let Ok(Ok(names)) = timeout(NAMING_LIMIT, read).await {
            for (row, name) in rows.into_iter().zip(names) {
                row.user = name;
            }
        }
    }
}

fn read_names(uids: Vec<u32>) -> Vec<String> {
    let mut users = HashMap::new();
    let name = |uid| users.entry(uid).or_insert_with(|| user(uid).unwrap_or_default()).clone();
    uids.into_iter().map(name).collect()
}

fn user(uid: u32) -> Option<String> {
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.name)
}
