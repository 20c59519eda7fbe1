//! Asks every node for its facts, over a connection that stays open.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, ToSocketAddrs},
    num::NonZeroUsize,
    time::Duration,
};

use weft_base::{lookups::Lookups, time::duration_to_proto};
use weft_client::{Daemon, Error, FanOut, Result, Server, facts, rpc::answer, tls::Tls};
use weft_proto::v1::{GetProbeResultsRequest, GetProbeResultsResponse, Job, ListJobsRequest};

use crate::{discovery::Directory, round::Missed};

/// A dead node holds up a round for the whole timeout.
pub(crate) const FAN_OUT: FanOut =
    FanOut { concurrency: NonZeroUsize::new(512).unwrap(), timeout: Duration::from_secs(4) };
/// A job that has failed is looked at for this long.
const RECENT: Duration = Duration::from_mins(2);
const MAX_JOBS: i32 = 200;

pub(crate) struct Node {
    pub(crate) address: String,
    /// The name that it last gave, or else its address.
    pub(crate) name: String,
    pub(crate) daemon: Option<Daemon>,
    /// Its live and recent jobs, as of its last answer.
    pub(crate) jobs: Vec<Job>,
    server: Server,
    has_answered: bool,
}

pub(crate) struct Nodes {
    pub(crate) all: Vec<Node>,
    lookups: Lookups,
}

impl Nodes {
    pub(crate) fn new() -> Self {
        Self { all: Vec::new(), lookups: Lookups::new(16) }
    }

    pub(crate) async fn ask(&mut self, directory: &Directory) -> (facts::Mesh, Missed) {
        let mut known =
            HashMap::<_, _>::from_iter(self.all.drain(..).map(|it| (it.server.clone(), it)));
        self.all.extend(directory.targets.iter().map(|it| {
            known.remove(&it.server).unwrap_or_else(|| {
                let (address, name, server) = (it.name.clone(), it.name.clone(), it.server.clone());
                Node { address, name, daemon: None, jobs: Vec::new(), server, has_answered: false }
            })
        }));
        let asked = self.all.iter_mut().map(|it| it.ask(directory.tls.as_ref(), &self.lookups));
        let replies = FAN_OUT.run(asked, |_| {}).await;
        let failed = self.all.iter().zip(&replies).filter(|it| it.1.is_err()).map(|it| it.0);
        let missed = Missed {
            has_nameless: failed.clone().any(|it| !it.has_answered),
            names: failed.map(|it| it.name.clone()).collect(),
        };
        let mesh = self.all.iter().map(|it| &*it.address).zip(replies).collect();
        // A daemon that is slow to list its jobs has still answered.
        FAN_OUT.run(self.all.iter_mut().map(Node::list_jobs), |_| {}).await;
        (mesh, missed)
    }
}

impl Node {
    /// The connection is kept only if the daemon answers, so a dead one is dialled again.
    async fn ask(
        &mut self,
        tls: Option<&Tls>,
        lookups: &Lookups,
    ) -> Result<GetProbeResultsResponse> {
        let daemon = match self.daemon.take() {
            Some(daemon) => daemon,
            None => self.dial(tls, lookups).await?,
        };
        let results = answer(daemon.probes().get_probe_results(GetProbeResultsRequest {})).await;
        if let Ok(results) = &results {
            self.name.clone_from(&results.node);
            self.has_answered = true;
        }
        self.daemon = matches!(results, Ok(_) | Err(Error::Refused(_))).then_some(daemon);
        results
    }

    async fn dial(&self, tls: Option<&Tls>, lookups: &Lookups) -> Result<Daemon> {
        // A dial's own lookup cannot be cancelled, so those would pile up behind a dead name server.
        if let Server::Tcp { host, .. } = &self.server
            && host.parse::<IpAddr>().is_err()
        {
            let host = host.clone();
            let found = lookups.run(move || (host, 0).to_socket_addrs()).await;
            if let Err(error) = found.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into())) {
                return Err(Error::Unreachable(vec![(self.server.clone(), error.into())]));
            }
        }
        Daemon::connect(Some(self.server.clone()), tls).await
    }

    async fn list_jobs(&mut self) -> Result<()> {
        let Some(daemon) = &self.daemon else { return Ok(()) };
        let since = Some(duration_to_proto(RECENT));
        let request = ListJobsRequest { page_size: MAX_JOBS, since, ..Default::default() };
        self.jobs = answer(daemon.jobs().list_jobs(request)).await?.jobs;
        Ok(())
    }
}
