//! `settings` and `reload`.

use weft_client::{Daemon, rpc::answer};
use weft_proto::v1;

use crate::{error::Result, output::Output, render::node as render};

/// Show the settings that differ from the defaults, and where each comes from
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl settings
  weftctl --nodes 'gpu[001-128]' settings mesh.")]
pub(super) struct Settings {
    /// Show every setting whose key starts with this, even if it has its default
    prefix: Option<String>,
    /// Show the defaults too
    #[arg(long)]
    all: bool,
}

impl Settings {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut response =
            answer(daemon.settings().get_settings(v1::GetSettingsRequest {})).await?;
        response.settings.retain(|it| match &self.prefix {
            Some(prefix) => it.key.starts_with(prefix),
            None => self.all || it.source() != v1::SettingSource::Default,
        });
        output.show(&response, render::settings)
    }
}

pub(super) async fn reload(daemon: &Daemon, output: Output) -> Result<()> {
    let response = answer(daemon.settings().reload_settings(v1::ReloadSettingsRequest {})).await?;
    output.show(&response, render::reloaded)
}
