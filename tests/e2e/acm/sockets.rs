//! Where weftd serves, and where it must not.

use std::{
    fs,
    net::TcpListener,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::UnixListener,
    },
};

use nix::unistd::geteuid;
use tokio::net::TcpStream;
use weft_proto::v1::SaRequesterKind;

use super::{Site, client::Client};
use crate::{harness::Daemon, sa::client::Port};

#[tokio::test]
async fn nothing_is_served_unless_it_is_configured() {
    let site = Site::new();
    let options = site.write("ibacm_opts.cfg", "server_mode loop");
    let daemon = Daemon::builder().args(["--acm-options", &options]).start().await;
    assert_eq!(daemon.metrics().await.value("weft_acm_clients", &[]), None);
    daemon.logged("not served without --acm-socket").await;
}

#[tokio::test]
async fn the_sockets_have_ibacms_names_replace_a_dead_servers_and_go_with_the_daemon() {
    let site = Site::new();
    let mut daemon = site.daemon().set("acm.tcp_port", "0").start().await;
    daemon.kill().await;
    daemon.restart().await;
    assert_eq!(site.files(), ["ibacm-tcp.port", "ibacm-unix.sock", "ibacm.port", "ibacm.sock"]);
    assert_eq!(fs::metadata(site.socket()).unwrap().permissions().mode() & 0o777, 0o666);
    Client::connect(&site.path("ibacm.sock")).assert_served(2).await;
    let port = fs::read_to_string(site.path("ibacm.port")).unwrap().trim().parse().unwrap();
    Client(TcpStream::connect(("127.0.0.1", port)).await.unwrap()).assert_served(3).await;

    let requesters = Port(&daemon, "sim0:1").status().await.requesters;
    let mut load: Vec<_> = requesters.iter().map(|r| (r.kind(), r.uid, r.pid, r.queries)).collect();
    load.sort();
    let this_process = (SaRequesterKind::Process, Some(geteuid().as_raw()), std::process::id(), 1);
    assert_eq!(load, [this_process, (SaRequesterKind::Anonymous, None, 0, 1)]);

    assert!(daemon.terminate().await.success());
    assert_eq!(site.files(), [""; 0]);
}

#[tokio::test]
async fn a_stale_port_file_is_removed_and_kernel_only_makes_no_link() {
    let site = Site::new();
    // Bound but not listening, so that nothing else can take the port meanwhile.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    site.write("ibacm.port", &closed.local_addr().unwrap().port().to_string());
    let options = site.write("options", "acme_plus_kernel_only yes");
    let _daemon = site.daemon().args(["--acm-options", &options]).start().await;
    assert_eq!(site.files(), ["ibacm-unix.sock", "options"]);
}

#[tokio::test]
async fn a_running_server_is_never_displaced() {
    for name in ["ibacm-unix.sock", "ibacm.sock"] {
        let site = Site::new();
        let _running = UnixListener::bind(site.path(name)).unwrap();
        let inode = || fs::metadata(site.path(name)).unwrap().ino();
        let before = inode();
        site.daemon().run().await.failed(1, "another process is serving there; if that is ibacm");
        assert_eq!((site.files(), inode()), (vec![name.into()], before));
    }
    let (site, running) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = running.local_addr().unwrap().port().to_string();
    site.daemon().set("acm.tcp_port", &port).run().await.failed(1, "Address already in use");
    site.write("ibacm-tcp.port", &port);
    site.daemon().run().await.failed(1, "another process is serving its port");
    assert_eq!(site.files(), ["ibacm-tcp.port"]);
}

#[tokio::test]
async fn a_file_in_the_sockets_place_is_kept() {
    let site = Site::new();
    site.write("ibacm-unix.sock", "precious");
    site.daemon().run().await.failed(1, "a file that is not a socket is in the way");
    assert_eq!(fs::read_to_string(site.socket()).unwrap(), "precious");
}
