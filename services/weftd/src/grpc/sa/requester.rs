//! Who is asking: a call's credentials, and the names behind them.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use nix::unistd::{Uid, User};
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};
use tonic::Request;
use weft::sa::Requester;
use weft_proto::v1::SaPort;

use crate::access::Caller;

/// User names may come from a directory server, and a status is most wanted when that is slow.
const NAMING_LIMIT: Duration = Duration::from_secs(2);

/// The process that opened the call's connection.
pub(super) fn of<T>(request: &Request<T>) -> Requester {
    match request.extensions().get::<Arc<Caller>>().map(Arc::as_ref) {
        Some(Caller::Local(user)) => {
            Requester::Process { uid: user.uid, pid: user.pid.unwrap_or(0) }
        }
        _ => Requester::Anonymous,
    }
}

/// Reads user and command names, on one thread at a time however many lookups hang.
#[derive(Default)]
pub(super) struct Namer(Arc<Mutex<()>>);

impl Namer {
    /// Fills in the names of the ports' requesters, if they can be read in time.
    pub(super) async fn name(&self, ports: &mut [SaPort]) {
        let rows = ports.iter_mut().flat_map(|port| &mut port.requesters);
        let (ids, rows): (Vec<_>, Vec<_>) =
            rows.filter_map(|row| Some(((row.uid?, row.pid), row))).unzip();
        if ids.is_empty() {
            return;
        }
        let read = async {
            let turn = self.0.clone().lock_owned().await;
            spawn_blocking(move || {
                let _turn = turn;
                read_names(ids)
            })
            .await
        };
        if let Ok(Ok(names)) = timeout(NAMING_LIMIT, read).await {
            for (row, names) in rows.into_iter().zip(names) {
                (row.user, row.command) = names;
            }
        }
    }
}

fn read_names(ids: Vec<(u32, u32)>) -> Vec<(String, String)> {
    let mut users = HashMap::new();
    let names = ids.into_iter().map(|(uid, pid)| {
        let user = users.entry(uid).or_insert_with(|| user(uid).unwrap_or_default());
        (user.clone(), command(uid, pid).unwrap_or_default())
    });
    names.collect()
}

fn user(uid: u32) -> Option<String> {
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.name)
}

fn command(uid: u32, pid: u32) -> Option<String> {
    // The pid may have gone to another user's process since.
    fs::metadata(format!("/proc/{pid}")).ok().filter(|folder| folder.uid() == uid)?;
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}
