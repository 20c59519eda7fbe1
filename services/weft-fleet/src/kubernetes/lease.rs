//! Chooses the one replica that writes to the Nodes.

use std::time::{Duration, Instant};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use nix::unistd::gethostname;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Term {
    Begun,
    Kept,
}

pub(super) struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    /// The Lease's last version, and when it was first seen. So the replicas' clocks need not agree.
    observed: (Option<String>, Instant),
}

impl Election {
    pub(super) fn new(client: Client, name: String, duration: Duration) -> Self {
        let identity =
            format!("{}_{}", gethostname().unwrap_or_default().display(), std::process::id());
        Self {
            api: Api::default_namespaced(client),
            name,
            identity,
            duration,
            observed: (None, Instant::now()),
        }
    }

    /// `None` while another replica leads.
    pub(super) async fn renew(&mut self) -> kube::Result<Option<Term>> {
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
        if lease.metadata.resource_version != self.observed.0 {
            self.observed = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let term = match lease.spec.and_then(|it| it.holder_identity) {
            Some(holder) if holder == self.identity => Term::Kept,
            Some(_) if self.observed.1.elapsed() < self.duration => return Ok(None),
            _ => Term::Begun,
        };
        lease.metadata.name = Some(self.name.clone());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: self.duration.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let written = match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await,
            None => self.api.create(&PostParams::default(), &lease).await,
        };
        match written {
            Err(kube::Error::Api(it)) if it.is_conflict() || it.is_already_exists() => {
                return Ok(None);
            }
            Ok(_) if term == Term::Begun => tracing::info!("this replica now leads"),
            written => drop(written?),
        }
        Ok(Some(term))
    }
}
