//! SettingsService. It is here since only `app` knows every setting.

use tokio::sync::{mpsc, oneshot};
use weft_base::{
    calls,
    error::{Result, failure, stopping},
    events::Severity,
    reasons,
    settings::{Group, Live, MAX_PRINTED_BYTES, Row},
    text::clip,
};
use weft_proto::v1::*;

use super::{reload::Reply, settings::Settings};

reasons! {
    pub(super) enum SettingsReason {
        /// The files cannot be used, as the message says. The running settings stay.
        ReloadFailed = "RELOAD_FAILED", FailedPrecondition;
    }
}

calls! {
    impl settings_service_server::{SettingsService, SettingsServiceServer} for SettingsApi;

    // The settings tell who has which permission.
    get_settings(GetSettingsRequest) -> GetSettingsResponse: Admin;
    reload_settings(ReloadSettingsRequest) -> ReloadSettingsResponse: Admin, audit |_| None;
}

pub(super) struct SettingsApi {
    pub(super) settings: Live<Settings>,
    pub(super) reloads: mpsc::Sender<Reply>,
}

impl SettingsApi {
    async fn get_settings(&self, _: GetSettingsRequest) -> Result<GetSettingsResponse> {
        let setting = |Row { key, input, source }| Setting {
            key: key.into(),
            value: clip(input.to_string(), MAX_PRINTED_BYTES),
            source: SettingSource::from(source).into(),
        };
        let settings = self.settings.get();
        Ok(GetSettingsResponse { settings: settings.rows().into_iter().map(setting).collect() })
    }

    async fn reload_settings(&self, _: ReloadSettingsRequest) -> Result<ReloadSettingsResponse> {
        let (reply, outcome) = oneshot::channel();
        self.reloads.send(reply).await.map_err(|_| stopping())?;
        let outcome = outcome.await.map_err(|_| stopping())?;
        let (severity, summary) =
            outcome.map_err(|problem| failure(SettingsReason::ReloadFailed, problem, &[]))?;
        Ok(ReloadSettingsResponse { summary, needs_restart: severity == Severity::Warning })
    }
}
