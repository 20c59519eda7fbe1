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
    process::defer_hangups();
    #[cfg(feature = "rdma")]
    weft_rdma::heap::share_one_heap();
    let flags = app::flags::Flags::parse_or_exit();
    if let Some(document) = flags.document() {
        return match document.and_then(|text| io::stdout().write_all(text.as_bytes())) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                fail(io::stderr(), FAILED_TO_START, error)
            }
            _ => ExitCode::SUCCESS,
        };
    }
    if let Some(folder) = &flags.reference {
        return match reference::write(folder, &Settings::definitions(), app::features::REFERENCE) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => fail(io::stderr(), FAILED_TO_START, error),
        };
    }
    let inherited = match Inherited::from_environment(ibacm::STORED_NAME) {
        Ok(inherited) => inherited,
        Err(error) => return fail(io::stderr(), FAILED_TO_START, format!("{error:#}")),
    };
    let mut sources = flags.sources();
    sources.flags.extend(ibacm::inherited_socket(&inherited));
    let (settings, acm_files) = match app::settings::load(&sources) {
        Ok(loaded) => loaded,
        Err(error) => return fail(io::stderr(), WRONG_USAGE, error),
    };
    settings.ports.apply(Sysfs(settings.sysfs.value.clone()));
    if flags.check {
        if let Err(error) = app::check::print_settings(&sources, &settings, &acm_files) {
            return fail(io::stderr(), WRONG_USAGE, error);
        }
        return match process::block_on(app::check::examine(settings)) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => fail(io::stderr(), FOUND_ERRORS, format!("{error:#}")),
        };
    }
    let log = Log::start();
    let logs_json = settings.telemetry.log_format.value == LogFormat::Json;
    let daemon = app::run(sources, settings, acm_files, inherited, &log);
    let status = match process::block_on(daemon) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if logs_json && tracing::dispatcher::has_been_set() => {
            tracing::error!("{}", text::line(&format!("{error:#}")));
            FAILED_TO_START.into()
        }
        Err(error) => fail(log.writer(), FAILED_TO_START, format!("{error:#}")),
    };
    log.finish();
    status
}

fn fail(mut output: impl Write, status: u8, error: impl Display) -> ExitCode {
    let line = format!("weftd: {}\n", text::line(&error.to_string()));
    let _ = output.write_all(line.as_bytes());
    status.into()
}
