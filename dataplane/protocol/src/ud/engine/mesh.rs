//! Connects the mesh's prober to the engine's peers and rails.
//!
//! Probes use messaging's sessions, so they are signed. The mesh leaves those sessions open,
//! because ending one could fail a message that the peer has just begun.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{Engine, names::NameCheck};
use crate::ud::{
    Event, Failure, Identity, MeshConfig, MeshReport, NameConflict, Rail, RailAddress, RailId,
    RailName, Target,
    probe::{Contact, Link, ProbeTransport, Prober},
    rail::RailPair,
};

/// A peer that was heard this recently is not lost, whatever becomes of dials to it.
const QUIET: Duration = Duration::from_secs(2);

impl Engine {
    /// Starts, changes or stops probing. Other nodes' probes are answered either way.
    pub fn set_mesh(&mut self, now: Instant, config: Option<MeshConfig>) {
        match (config, &mut self.prober) {
            (Some(config), Some(prober)) => prober.configure(now, config),
            (Some(config), None) => {
                let seed = u64::from_be_bytes(self.shared.entropy.draw());
                self.prober = Some(Box::new(Prober::new(now, config, seed)));
            }
            (None, _) => (self.prober, self.shared.cut_off_since) = (None, None),
        }
    }

    /// Sets the rails that cannot be used, with the reasons. Probes do not fall back from them to
    /// UDP.
    pub fn set_unusable_rails(&mut self, rails: Vec<(RailName, String)>) {
        self.unusable_rails = rails;
    }

    /// Answers an [`Event::LookUp`].
    pub fn handle_lookup(&mut self, target: &Target, found: Result<SocketAddr, String>) {
        if let Some(prober) = &mut self.prober {
            prober.handle_lookup(target, found);
        }
    }

    /// `None` unless it is probing.
    pub fn mesh(&self, now: Instant) -> Option<MeshReport> {
        let prober = self.prober.as_ref()?;
        let mut report = prober.report(now, &ProbeTransport::rails(self), &self.unusable_rails);
        for peer in &mut report.unreachable {
            let id = peer.name.as_ref().and_then(|name| self.names.get(name));
            let session = id.and_then(|id| self.peers[id.slot as usize].session.as_ref());
            if let Some(it) = session.filter(|it| Some(it.last_heard()) > peer.last_heard) {
                (peer.last_heard, peer.epoch) = (Some(it.last_heard()), Some(it.remote_epoch));
            }
        }
        Some(report)
    }

    pub(super) fn handle_mesh_timeout(&mut self, now: Instant) {
        if let Some(mut prober) = self.prober.take() {
            prober.handle_timeout(now, self);
            self.prober = Some(prober);
        }
    }
}

impl ProbeTransport for Engine {
    fn rails(&self) -> Vec<Rail> {
        let rails = self.shared.rails.iter();
        let has_ports =
            !self.unusable_rails.is_empty() || rails.clone().any(|it| it.port.is_some());
        rails.filter(|rail| rail.port.is_some() == has_ports).cloned().collect()
    }

    fn look_up(&mut self, target: &Target) {
        self.shared.events.push_back(Event::LookUp(target.clone()));
    }

    fn identify(&mut self, now: Instant, address: SocketAddr) {
        Engine::identify(self, now, address);
    }

    fn contact(&mut self, now: Instant, identity: &Identity, address: SocketAddr) -> Contact {
        let Identity { name, epoch, asker, .. } = identity.clone();
        if name == self.shared.config.name {
            if epoch == self.shared.config.epoch {
                return Contact::Itself;
            }
            let mut own = self.shared.config.listen;
            if own.ip().is_unspecified() {
                own.set_ip(asker);
            }
            let conflict = NameConflict { name, addresses: [own, address], both_answer: true };
            return Contact::Failed(self.note_conflict(now, conflict).to_string());
        }
        let id = match self.check_name(now, (&name, epoch), address) {
            NameCheck::Granted => self.find_or_insert(now, &name, address),
            NameCheck::Pending => return Contact::Pending,
            NameCheck::Denied(conflict) => return Contact::Failed(conflict.to_string()),
        };
        let id = match id {
            Ok(id) => id,
            Err(error) => return Contact::Failed(error.to_string()),
        };
        let peer = &mut self.peers[id.slot as usize];
        if peer.learned {
            (peer.address, peer.epoch) = (address, Some(epoch));
        }
        peer.dialler.owes_introduction = true;
        self.update_peer(now, id);
        Contact::Begun
    }

    fn link(&self, name: &str) -> Link<'_> {
        let Some(id) = self.names.get(name) else { return Link::Down(None) };
        let peer = &self.peers[id.slot as usize];
        let given_up = peer.last_error.as_deref().filter(|_| peer.is_lost).map(|(_, cause)| cause);
        // A probe sent before the peer has its half of the session would be dropped.
        match peer.session.as_ref().filter(|session| session.is_mutual) {
            Some(session) => Link::Up {
                session: session.fence,
                epoch: session.remote_epoch,
                rails: session.routes.remotes(),
            },
            None => Link::Down(peer.dialler.failure.as_deref().or(given_up)),
        }
    }

    fn send(&mut self, now: Instant, name: &str, rails: RailPair, token: u32, size: u16) {
        let Some(&id) = self.names.get(name) else { return };
        if let Some(session) = &mut self.peers[id.slot as usize].session {
            session.push_probe(rails, token, size);
        }
        self.arm(now, id);
    }

    /// The session stays, since a message may yet get through before its own timeout.
    fn report_unreachable(&mut self, now: Instant, name: &str, failure: &Failure) {
        let Some(id) = self.names.get(name) else { return };
        let peer = &mut self.peers[id.slot as usize];
        if !peer.is_lost && peer.session.as_ref().is_none_or(|it| it.last_heard() + QUIET <= now) {
            (peer.is_lost, peer.last_error) = (true, Some(Box::new((now, failure.clone()))));
        }
    }

    fn report_cut_off(&mut self, since: Option<Instant>) {
        self.shared.cut_off_since = since;
    }

    fn report_silence(&mut self, rail: RailId, address: RailAddress) {
        self.shared.events.push_back(Event::Silent { rail, address });
    }
}
