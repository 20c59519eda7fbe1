//! Looks at the mesh's results at an interval, to note when things change.

use std::{collections::BTreeSet, time::Duration};

use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use weft::messaging::{MeshReport, RailName};
use weft_base::error::ApiError;

use super::{Mesh, host};

const INTERVAL: Duration = Duration::from_secs(2);
/// The results are of use without the host's part, which can wait for an adapter's firmware.
const HOST_TIMEOUT: Duration = Duration::from_secs(1);

impl Mesh {
    pub(super) async fn watch(self) -> Result<(), ApiError> {
        let mut settings = self.settings.clone();
        loop {
            if !settings.latest().has_mesh() {
                settings.reloaded().await;
                continue;
            }
            if let Some(status) = self.status().await? {
                self.rails_without_link(&status.report).await?;
            }
            sleep(INTERVAL).await;
        }
    }

    /// Asks the host about the rails that are silent, and notes when each problem began.
    pub(super) async fn rails_without_link(
        &self,
        report: &MeshReport,
    ) -> Result<BTreeSet<RailName>, ApiError> {
        let rails = report.rails.iter().filter(|rail| rail.is_silent);
        let rails: BTreeSet<_> = rails.map(|rail| rail.name.clone()).collect();
        let down = match rails.is_empty() {
            true => rails,
            false => {
                let listen = self.messaging.call(|it| it.address().ip()).await?;
                self.ask_host(move || host::without_link(rails, listen)).await
            }
        };
        self.problem_times.lock().update(&report.rails, &down);
        Ok(down)
    }

    /// One question at a time, so that a host that hangs ties up one thread.
    pub(super) async fn ask_host<T: Default + Send + 'static>(
        &self,
        question: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let ask = async {
            let turn = self.host_turn.clone().lock_owned().await;
            spawn_blocking(move || (question(), drop(turn)).0).await.ok()
        };
        timeout(HOST_TIMEOUT, ask).await.ok().flatten().unwrap_or_default()
    }
}
