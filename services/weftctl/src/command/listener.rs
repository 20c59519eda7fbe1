//! `listener`.

use std::{num::NonZeroUsize, time::Duration};

use weft_client::{
    Daemon,
    rpc::{answer, pages, request_id},
};
use weft_proto::v1;

use super::mask;
use crate::{
    error::Result,
    output::Output,
    parse::{self, Policy, Protocol, Transport},
    render::listener as render,
};

/// Open, inspect, change and delete listeners
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl listener create storage 0.0.0.0:7471 --policy manual
  weftctl listener list")]
pub(super) enum Command {
    Create(Create),
    /// List the listeners
    #[command(after_help = "Examples:\n  weftctl listener list")]
    List {
        /// Only the first N by name
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Show a listener, its transports and its counters
    #[command(after_help = "Examples:\n  weftctl listener get storage")]
    Get {
        /// The listener's name
        name: String,
    },
    Update(Update),
    /// Undo `update` on a listener that the configuration file declares
    #[command(after_help = "Examples:\n  weftctl listener reset storage")]
    Reset {
        /// The listener's name
        name: String,
    },
    /// Delete a listener and reject its waiting requests; its connections stay
    #[command(after_help = "\
For a listener that has left the configuration file, it discards the overrides that were kept.

Examples:
  weftctl listener delete storage")]
    Delete {
        /// The listener's name
        name: String,
    },
}

/// Open a listener, which comes back on the same port after a restart
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl listener create echo 0.0.0.0:7471 --echo
  weftctl listener create storage 10.1.0.5:0 --policy manual --allow 10.1.0.0/16
  weftctl listener create pod --interface net1 --port 7471
  weftctl listener create stock '[fe80::1%ib0]:7471' --protocol raw --transport verbs")]
pub(super) struct Create {
    /// A name of letters, digits, '.', '_' and '-'
    name: String,
    /// HOST:PORT or [IPV6%SCOPE]:PORT; port 0 picks a free one
    #[arg(required_unless_present = "interface", conflicts_with_all = ["interface", "port", "ipv6"])]
    address: Option<String>,
    /// Bind this network interface's address, even if it appears later or changes
    #[arg(long, value_name = "NAME", requires = "port")]
    interface: Option<String>,
    /// The port to bind on that interface; 0 picks a free one
    #[arg(long, value_name = "N", requires = "interface")]
    port: Option<u16>,
    /// Bind that interface's IPv6 address, and not its IPv4 one
    #[arg(long, requires = "interface")]
    ipv6: bool,
    /// The transports to bind, with commas between them [default: all that reach the address]
    #[arg(long = "transport", value_name = "TRANSPORT", value_delimiter = ',')]
    transports: Vec<Transport>,
    /// The wire protocol; raw has no header, so that any program can connect [default: weft]
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Send every message back
    #[arg(long)]
    echo: bool,
    #[command(flatten)]
    admission: Admission,
}

/// Change how a listener admits requests; options that are left out keep their values
#[derive(Debug, clap::Args)]
#[command(mut_group("Admission", |group| group.required(true)), after_help = "\
The defaults are those of `listener create`, and do not apply here.

Examples:
  weftctl listener update storage --policy reject --reason 'down until 14:00'
  weftctl listener update storage --policy accept --allow any")]
pub(super) struct Update {
    /// The listener's name
    name: String,
    #[command(flatten)]
    admission: Admission,
}

#[derive(Debug, clap::Args)]
struct Admission {
    /// What happens to a request; manual holds it for `weftctl request` [default: accept]
    #[arg(long)]
    policy: Option<Policy>,
    /// What the reject policy tells clients, in up to 128 bytes
    #[arg(long = "reason", value_name = "TEXT")]
    reject_reason: Option<String>,
    /// The most requests that may wait for a decision [default: 1024]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    backlog: Option<u32>,
    /// A network or address that clients may come from, or `any`; repeat it to give the whole list
    /// [default: any]
    #[arg(long = "allow", value_name = "CIDR", value_delimiter = ',')]
    allowed_networks: Vec<String>,
    /// How long a request may wait, under 60s [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    decision_timeout: Option<Duration>,
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.listeners();
        match self {
            Self::Create(create) => {
                let response = answer(client.create_listener(create.request())).await?;
                output.show(&response, |response| render::details(response.listener.as_ref()))
            }
            Self::List { limit } => {
                let fetch = async |page_size, page_token| {
                    client.list_listeners(v1::ListListenersRequest { page_size, page_token }).await
                };
                let all = pages(limit, fetch, |it| (&mut it.listeners, &mut it.next_page_token));
                output.show(&all.await?, render::list)
            }
            Self::Get { name } => {
                let response = answer(client.get_listener(v1::GetListenerRequest { name })).await?;
                output.show(&response, |response| render::details(response.listener.as_ref()))
            }
            Self::Update(update) => {
                let response = answer(client.update_listener(update.request())).await?;
                output.show(&response, |response| render::details(response.listener.as_ref()))
            }
            Self::Reset { name } => {
                let request = v1::UpdateListenerRequest {
                    listener: Some(v1::Listener { name, ..Default::default() }),
                    update_mask: None,
                    reset_to_file: true,
                };
                let response = answer(client.update_listener(request)).await?;
                output.show(&response, |response| render::details(response.listener.as_ref()))
            }
            Self::Delete { name } => {
                let request = v1::DeleteListenerRequest { name: name.clone() };
                let response = answer(client.delete_listener(request)).await?;
                output.show(&response, |response| render::deleted(&name, response))
            }
        }
    }
}

impl Create {
    fn request(self) -> v1::CreateListenerRequest {
        let listener = v1::Listener {
            address: self.address.unwrap_or_default(),
            interface: self.interface.map(|name| v1::ListenerInterface {
                name,
                port: self.port.unwrap_or_default().into(),
                ipv6: self.ipv6,
            }),
            transports: parse::codes(&self.transports),
            protocol: parse::code(self.protocol),
            echo: self.echo,
            ..self.admission.listener(self.name)
        };
        v1::CreateListenerRequest { listener: Some(listener), request_id: request_id() }
    }
}

impl Update {
    fn request(self) -> v1::UpdateListenerRequest {
        let Self { name, admission } = self;
        v1::UpdateListenerRequest {
            update_mask: mask([
                ("policy", admission.policy.is_some()),
                ("reject_reason", admission.reject_reason.is_some()),
                ("backlog", admission.backlog.is_some()),
                ("allowed_networks", !admission.allowed_networks.is_empty()),
                ("decision_timeout", admission.decision_timeout.is_some()),
            ]),
            listener: Some(admission.listener(name)),
            reset_to_file: false,
        }
    }
}

impl Admission {
    fn listener(mut self, name: String) -> v1::Listener {
        // Beside real networks, `any` is more likely a mistake, and the daemon refuses it.
        if self.allowed_networks == ["any"] {
            self.allowed_networks.clear();
        }
        v1::Listener {
            name,
            policy: parse::code(self.policy),
            reject_reason: self.reject_reason.unwrap_or_default(),
            backlog: self.backlog.unwrap_or_default(),
            allowed_networks: self.allowed_networks,
            decision_timeout: self.decision_timeout.map(Into::into),
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::command::{self, Cli};

    #[test]
    fn an_update_names_what_was_given_even_if_it_is_empty() {
        let line = ["weftctl", "listener", "update", "a", "--reason", "", "--allow", "any"];
        let command::Command::Listener(Command::Update(update)) = Cli::parse_from(line).command
        else {
            panic!("not an update");
        };
        let request = update.request();
        assert_eq!(request.update_mask.unwrap().paths, ["reject_reason", "allowed_networks"]);
        assert_eq!(request.listener, Some(v1::Listener { name: "a".into(), ..Default::default() }));
    }
}
