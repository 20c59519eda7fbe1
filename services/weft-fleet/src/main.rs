//! weft-fleet: watches a cluster's daemons, remembers its incidents, and marks the nodes at fault.

mod api;
mod app;
mod discovery;
mod heat_map;
mod jobs;
mod kubernetes;
mod metrics;
mod nodes;
mod page;
mod policy;
mod round;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod tracker;
mod watch;

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, Parser};
use weft_base::{
    process,
    settings::{Entry, Input, Sources, key_and_value},
    telemetry::logs::Log,
    text,
};

use self::settings::Settings;

const FAILED_TO_START: u8 = 1;
/// clap uses the same exit status.
const WRONG_USAGE: u8 = 2;

/// Watches a cluster's weftd daemons, remembers its incidents, and marks the nodes at fault.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Settings come from the defaults, then the file, then WEFT_* variables, then flags. SIGHUP reads the
files again.

Exit status: 0 stopped cleanly, 1 could not start, 2 wrong usage or bad settings."
)]
struct Flags {
    /// Read settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemons to watch, such as 'gpu[001-128]', or those of a host file, such as ./hosts
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    /// The folder of the database [default: /var/lib/weft-fleet]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<String>,
    /// Serve gRPC here; may be repeated [default: fleet.sock in the state folder]
    #[arg(long, value_name = "unix:PATH|ADDRESS")]
    grpc: Vec<String>,
    /// Serve the status page, /metrics, /healthz and /readyz here [default: 127.0.0.1:9462]
    #[arg(long, value_name = "ADDRESS|off")]
    http: Option<String>,
    /// Give any setting a value; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    set: Vec<(String, String)>,
    /// Validate the settings, print them with their sources, and exit
    #[arg(long)]
    check: bool,
    /// Print the manual page, and exit
    #[arg(long, exclusive = true)]
    manual: bool,
}

impl Flags {
    fn sources(&self) -> Sources {
        let text = |value: &Option<String>| value.clone().map(Input::Text);
        let named = [
            ("--nodes", "nodes.list", text(&self.nodes)),
            ("--state-dir", "state_dir", text(&self.state_dir)),
            (
                "--grpc",
                "grpc.listen",
                (!self.grpc.is_empty()).then(|| Input::List(self.grpc.clone())),
            ),
            ("--http", "http.listen", text(&self.http)),
        ];
        let named =
            named.into_iter().filter_map(|(name, key, input)| Some(Entry::flag(name, key, input?)));
        let set =
            self.set.iter().map(|(key, value)| Entry::flag("--set", key, value.as_str().into()));
        let (variables, flags) = (env::vars_os().collect(), set.chain(named).collect());
        Sources { file: self.config.clone(), variables, flags }
    }
}

fn main() -> ExitCode {
    run().err().unwrap_or(ExitCode::SUCCESS)
}

/// The error is the exit status, whose cause has been printed.
fn run() -> Result<(), ExitCode> {
    weft_base::PROGRAM.get_or_init(|| "weft-fleet");
    process::defer_hangups();
    let flags = Flags::try_parse().unwrap_or_else(|error| weft_client::usage::exit(error));
    if flags.manual {
        let written = clap_mangen::Man::new(Flags::command()).render(&mut io::stdout());
        return written.map_err(exit_with(FAILED_TO_START));
    }
    let sources = flags.sources();
    let settings = Settings::load(&sources).map_err(exit_with(WRONG_USAGE))?;
    if flags.check {
        let written = io::stdout().write_all(weft_base::settings::print(&settings).as_bytes());
        return written.map_err(exit_with(FAILED_TO_START));
    }
    let log = Log::start();
    let outcome = process::block_on(app::run(sources, settings, &log));
    log.finish();
    outcome.map_err(exit_with(FAILED_TO_START))
}

fn exit_with<E: Display>(status: u8) -> impl FnOnce(E) -> ExitCode {
    move |error| {
        let _ = writeln!(io::stderr(), "weft-fleet: {}", text::line(&format!("{error:#}")));
        status.into()
    }
}
