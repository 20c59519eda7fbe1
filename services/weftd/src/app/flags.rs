//! The command line.

use std::{env, io, path::PathBuf};

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use weft_base::settings::{Entry, Input, Sources, key_and_value};

const EXAMPLES: &str = "\
Settings come from the defaults, then the file, then WEFT_* variables, then flags.
SIGHUP reads the files again. SIGTERM and SIGINT drain the daemon and exit 0.

Examples:
  Start with no root and no device, where weftctl finds it:
    weftd
  Run a second daemon on this machine:
    weftd --state-dir /tmp/b --grpc unix:/tmp/b/weftd.sock --http off
  Try many path queries at once, on a simulated subnet:
    weftd --simulate-subnet 1024 --set sa.depth=8
  Exchange messages with the other nodes that have the key:
    weftd --peer-listen 0.0.0.0:7461 --cluster-key-file /etc/weft/cluster.key
  Replace ibacm, using its files:
    weftd --acm-socket /run/ibacm-unix.sock --acm-options /etc/rdma/ibacm_opts.cfg
  Show every setting and where it comes from, and examine the node:
    weftd --config /etc/weft/weftd.toml --check

Exit status: 0 stopped cleanly, 1 could not start or --check found an error, 2 wrong usage or bad
settings.";

/// Watches this node's RDMA jobs and ports, and runs its listeners, messages and SA queries.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// Read settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Validate the settings, print them with their sources, examine the node, and exit
    #[arg(long)]
    pub(crate) check: bool,

    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,

    /// The folder of the database [default: /var/lib/weft for root, else ~/.local/state/weft]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<String>,

    /// Give any setting a value; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    set: Vec<(String, String)>,

    /// Serve gRPC here; may be repeated [default: the unix socket where weftctl looks]
    #[arg(long, value_name = "unix:PATH|ADDRESS")]
    grpc: Vec<String>,

    /// Serve the status page, /metrics, /healthz and /readyz here [default: 127.0.0.1:9460]
    #[arg(long, value_name = "ADDRESS|off")]
    http: Option<String>,

    /// Send traces to this OTLP/gRPC collector, such as http://127.0.0.1:4317; https uses TLS
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,

    /// Exchange messages with other nodes here, by TCP and UDP; the usual port is 7461
    #[arg(long, value_name = "ADDRESS")]
    peer_listen: Option<String>,

    /// Admit only peers that have a key from this file, whose lines are `ID SECRET`
    #[arg(long, value_name = "FILE")]
    cluster_key_file: Option<String>,

    /// Serve ibacm's protocol here; its clients look at /run/ibacm-unix.sock
    #[arg(long, value_name = "PATH")]
    acm_socket: Option<String>,

    /// Take settings, and the hosts and route files, from this ibacm_opts.cfg
    #[arg(long, value_name = "FILE")]
    acm_options: Option<String>,

    /// Take the names of this node's ports from this ibacm_addr.cfg
    #[arg(long, value_name = "FILE")]
    acm_addresses: Option<String>,

    /// Add a port on a simulated subnet of this many hosts
    #[arg(long, value_name = "HOSTS")]
    simulate_subnet: Option<String>,

    /// Print this shell's completion script, and exit
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,

    /// Print the manual page, and exit
    #[arg(long, exclusive = true)]
    manual: bool,

    /// Write the reference pages of the manual into this folder, and exit
    #[arg(long, value_name = "DIR", exclusive = true, hide = true)]
    pub(crate) reference: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|error| weft_client::usage::exit(error))
    }

    /// What `--completions` or `--manual` asks for.
    pub(crate) fn document(&self) -> Option<io::Result<String>> {
        let mut text = Vec::new();
        if let Some(shell) = self.completions {
            clap_complete::generate(shell, &mut Self::command(), "weftd", &mut text);
            return Some(Ok(String::from_utf8_lossy(&text).into()));
        }
        self.manual.then(|| {
            clap_mangen::Man::new(Self::command()).render(&mut text)?;
            // `.nf` keeps roff from joining the examples' lines.
            Ok(String::from_utf8_lossy(&text).replace(".SH EXTRA\n", ".SH NOTES\n.nf\n"))
        })
    }

    /// Where this process takes its settings from.
    pub(crate) fn sources(&self) -> Sources {
        let text = |value: &Option<String>| value.clone().map(Input::Text);
        let grpc = (!self.grpc.is_empty()).then(|| Input::List(self.grpc.clone()));
        let named = [
            ("--name", "name", text(&self.name)),
            ("--state-dir", "state_dir", text(&self.state_dir)),
            ("--grpc", "grpc.listen", grpc),
            ("--http", "http.listen", text(&self.http)),
            ("--otlp", "otlp.endpoint", text(&self.otlp)),
            ("--peer-listen", "messaging.listen", text(&self.peer_listen)),
            ("--cluster-key-file", "messaging.key_file", text(&self.cluster_key_file)),
            ("--acm-socket", "acm.socket", text(&self.acm_socket)),
            ("--acm-options", "acm.options", text(&self.acm_options)),
            ("--acm-addresses", "acm.addresses", text(&self.acm_addresses)),
            ("--simulate-subnet", "simulated_subnet.hosts", text(&self.simulate_subnet)),
        ];
        let named =
            named.into_iter().filter_map(|(name, key, input)| Some(Entry::flag(name, key, input?)));
        let set =
            self.set.iter().map(|(key, value)| Entry::flag("--set", key, value.as_str().into()));
        Sources {
            file: self.config.clone(),
            variables: env::vars_os().collect(),
            flags: set.chain(named).collect(),
        }
    }
}
