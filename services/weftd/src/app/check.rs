//! `weftd --check`.

use std::io::{self, Write};

use weft_base::settings::{Live, Sources, print};

use super::settings::{Settings, doctor_setup};
use crate::features::{
    doctor::offline,
    ibacm::{self, AcmFiles},
};

/// Checks the files that start-up reads only later, and prints the settings.
pub(crate) fn print_settings(
    sources: &Sources,
    settings: &Settings,
    files: &AcmFiles,
) -> Result<(), String> {
    if let Some(routes) = &settings.ibacm.acm_routes.value {
        ibacm::read_routes(routes, &[]).map_err(|error| error.to_string())?;
    }
    let port = settings.messaging.messaging_listen.value.map_or(0, |listen| listen.port());
    let comments =
        |lines: Vec<String>| String::from_iter(lines.iter().map(|line| format!("# {line}\n")));
    let peers = comments(settings.mesh.describe_peers_file(port)?.into_iter().collect());
    let misspelt = comments(sources.misspelt_variables::<Settings>());
    // The exit status is the result, so a closed pipe does not matter.
    let _ = write!(io::stdout(), "{misspelt}{}{files}{peers}", print(settings));
    Ok(())
}

/// Prints the doctor's findings, and fails with its errors.
pub(crate) async fn examine(settings: Settings) -> anyhow::Result<()> {
    let sa = settings.paths.engine_config();
    let diagnosis = offline::run(doctor_setup(&Live::fixed(settings)), sa).await;
    let _ = write!(io::stdout(), "\n{}", offline::comments(&diagnosis));
    offline::verdict(&diagnosis).map_err(anyhow::Error::msg)
}
