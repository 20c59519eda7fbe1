//! The `weft` library against another process that embeds it: one suite for every operation, over
//! TCP on loopback and over verbs between the two hosts of the Soft-RoCE lab.

mod access;
mod decisions;
mod example;
mod faults;
mod operations;
mod ordering;
mod rogue;
mod target;

use std::{any::Any, env, process::Stdio, time::Duration};

use tokio::io::{AsyncBufReadExt, BufReader};
use weft::*;

use crate::harness::{command, in_time, peer};

macro_rules! suite {
    (both { $($module:ident::$test:ident)+ } verbs { $($verbs_module:ident::$verbs_test:ident)+ }) => {
        mod sockets {$(
            #[tokio::test]
            async fn $test() {
                super::run(weft::Transport::Sockets, super::$module::$test).await;
            }
        )+}

        suite!(@roce $($module::$test)+ $($verbs_module::$verbs_test)+);
    };
    (@roce $($module:ident::$test:ident)+) => {
        mod roce {$(
            #[tokio::test]
            #[ignore = "needs the Soft-RoCE lab"]
            async fn $test() {
                super::run(weft::Transport::Verbs, super::$module::$test).await;
            }
        )+}
    };
}

suite! {
    both {
        operations::every_operation_works_bare
        operations::every_operation_works_through_one_proxy
        operations::every_operation_works_through_two_proxies
        operations::eight_connections_race_mixed_atomics_and_the_totals_are_exact
        operations::large_messages_go_by_rendezvous_before_and_after_a_region_is_used
        operations::puts_and_gets_too_long_to_copy_arrive_intact
        operations::a_handler_takes_what_waited_and_what_comes_later
        ordering::operations_before_wire_up_complete_in_order
        ordering::operations_before_a_reject_all_fail_with_its_reason
        ordering::proxies_go_on_and_off_under_load_and_nothing_is_lost
        ordering::a_dropped_future_neither_frees_nor_keeps_its_buffer
        access::a_refused_access_fails_alone_and_changes_no_byte
        access::an_outgoing_connection_grants_to_its_own_peer_alone
        faults::a_killed_peer_fails_every_operation
        faults::a_stopped_peer_is_found_by_keepalive
    }
    verbs {
        access::puts_gets_and_atomics_need_nothing_of_the_peers_cpu
        rogue::the_device_refuses_a_peer_that_skips_every_check
        faults::a_cut_link_fails_every_operation_on_both_transports
        faults::a_raw_peer_may_hold_data_back_but_one_that_is_cut_off_is_lost
        faults::a_removed_device_fails_every_operation
    }
}

#[tokio::test]
#[ignore = "not a test: it is the other process of the library's tests"]
async fn target_process() {
    target::serve(env::var(target::HOST_VARIABLE).unwrap()).await;
}

/// A worker in this process, and the target that it talks to.
struct Lab {
    node: Node,
    transport: Transport,
    target: target::Directory,
}

async fn run(transport: Transport, test: impl AsyncFnOnce(Lab) + Send + 'static) {
    let (_process, target) = start_target(transport).await;
    let lab = move |node| Lab { node, transport, target };
    in_time(
        "the test",
        Worker::start(WorkerConfig::default()).unwrap().run(|node| test(lab(node))),
    )
    .await
    .unwrap();
}

/// Dropping the first part kills it.
async fn start_target(transport: Transport) -> (Box<dyn Any>, target::Directory) {
    let program = env::current_exe().unwrap();
    let arguments = ["--ignored", "--exact", "library::target_process", "--nocapture"];
    if transport == Transport::Verbs {
        let line = format!(
            "{}={} exec {program:?} {}",
            target::HOST_VARIABLE,
            peer::THERE,
            arguments.join(" ")
        );
        let mut process = peer::Remote::start(&line).await;
        let directory = target::Directory::parse(&process.read_past(target::READY).await);
        return (Box::new(process), directory);
    }
    let mut process = command(program)
        .args(arguments)
        .env(target::HOST_VARIABLE, "127.0.0.1")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    loop {
        let line = in_time("the target", lines.next_line()).await.unwrap().unwrap();
        if let Some((_, directory)) = line.split_once(target::READY) {
            return (Box::new((process, lines)), target::Directory::parse(directory));
        }
    }
}

impl Lab {
    fn options(&self, listener: &str) -> ConnectOptions {
        let mut options = ConnectOptions::new(self.target.address(listener));
        (options.transports, options.timeout) = (vec![self.transport], Duration::from_secs(100));
        options
    }

    fn connect(&self, listener: &str) -> Connection {
        self.node.connect(self.options(listener)).unwrap()
    }

    async fn signal_target(&self, signal: &str) {
        let line = format!("kill -{signal} {}", self.target.pid);
        match self.transport {
            Transport::Verbs => assert_eq!(peer::Remote::run(&line).await.0, 0),
            _ => drop(crate::harness::run(command("bash").args(["-c", &line])).await.succeeded()),
        }
    }
}

/// Has the target carry out an order, and gives its answer.
async fn order(connection: &Connection, order: &str) -> Bytes {
    connection.send_active(target::ORDERS, order.to_owned()).await.unwrap();
    connection.receive(target::ANSWER).await.unwrap().payload
}
