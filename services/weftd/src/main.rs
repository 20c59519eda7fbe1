//! The weft daemon.

mod app;
mod dataplane;
mod features;
mod schema;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use weft_base::{
    process, reference,
    settings::Group,
    systemd::Inherited,
    telemetry::logs::{Log, LogFormat},
    text,
};
use weft_host::sysfs::Sysfs;

use crate::{app::settings::Settings, features::ibacm};

const FAILED_TO_START: u8 = 1;
const FOUND_ERRORS: u8 = 1;
/// clap uses the same exit status.
const WRONG_USAGE: u8 = 2;

fn main() -> ExitCode {
    run().err().unwrap_or(ExitCode::SUCCESS)
}

/// The error is the exit status, whose cause has been printed.
fn run() -> Result<(), ExitCode> {
    process::defer_hangups();

    let flags = app::flags::Flags::parse_or_exit();
    if let Some(document) = flags.document() {
        return match document.and_then(|text| io::stdout().write_all(text.as_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.map_err(exit_with(FAILED_TO_START)),
        };
    }
    if let Some(folder) = &flags.reference {
        let ids =
            Vec::from_iter(weft_diagnosis::Id::ALL.iter().map(|id| (id.name(), id.meaning())));
        let written =
            reference::write(folder, &Settings::definitions(), app::features::REFERENCE, &ids);
        return written.map_err(exit_with(FAILED_TO_START));
    }
    let inherited =
        Inherited::from_environment(ibacm::STORED_NAME).map_err(exit_with(FAILED_TO_START))?;
    let mut sources = flags.sources();
    sources.flags.extend(ibacm::inherited_socket(&inherited));
    let (settings, acm_files) = app::settings::load(&sources).map_err(exit_with(WRONG_USAGE))?;
    settings.ports.apply(Sysfs(settings.sysfs.value.clone()));
    if flags.check {
        app::check::print_settings(&sources, &settings, &acm_files)
            .map_err(exit_with(WRONG_USAGE))?;
        return process::block_on(app::check::examine(settings)).map_err(exit_with(FOUND_ERRORS));
    }
    let log = Log::start();
    let logs_json = settings.telemetry.log_format.value == LogFormat::Json;
    let daemon = app::run(sources, settings, acm_files, inherited, &log);
    let outcome = process::block_on(daemon).map_err(|error| {
        if logs_json && tracing::dispatcher::has_been_set() {
            tracing::error!("{}", text::line(&format!("{error:#}")));
            return FAILED_TO_START.into();
        }
        fail(log.writer(), FAILED_TO_START, error)
    });
    log.finish();
    outcome
}

fn exit_with<E: Display>(status: u8) -> impl FnOnce(E) -> ExitCode {
    move |error| fail(io::stderr(), status, error)
}

fn fail(mut output: impl Write, status: u8, error: impl Display) -> ExitCode {
    let line = format!("weftd: {}\n", text::line(&format!("{error:#}")));
    let _ = output.write_all(line.as_bytes());
    status.into()
}
