//! The default port for paths and for atomics.

use crate::harness::{Adapter, Daemon, Sysfs};

async fn assert_default(sysfs: Sysfs, device: &str) {
    let daemon = sysfs.mount(sysfs.serve_with_verbs(Daemon::builder()).await).start().await;
    // No port has a umad device here, and the refusal names the one that was chosen.
    let refused = daemon.weftctl(&["path", "resolve", "1"]).await;
    assert!(refused.stderr.contains(&format!("{device}:1 cannot query its SA")), "{refused:?}");
    assert_eq!(daemon.api().create_region("r", 64, "").await.unwrap().atomics, device);
}

/// Each adapter is its board, its subnet manager's LID or 0 without a cable, and its PCI bus. They
/// are named `ib0` and up.
fn tree(adapters: &[(&'static str, u16, u8)]) -> Sysfs {
    let sysfs = Sysfs::new();
    for (at, &(board, sm_lid, bus)) in adapters.iter().enumerate() {
        let pci = (bus * 2, adapters[..at].iter().filter(|it| it.2 == bus).count() as u8);
        let (name, interface) = (format!("ib{at}"), String::new());
        let usual = Adapter::infiniband(&name, 1);
        sysfs.install(&Adapter { board, sm_lid, pci, interface, is_up: sm_lid != 0, ..usual });
    }
    sysfs
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn unshared_the_default_port_is_on_the_fabric_with_the_most_working_cards() {
    let b200 = Sysfs::b200();
    b200.install(&Adapter { board: "MT_0000000223", sm_lid: 7, ..Adapter::infiniband("ib0", 9) });
    assert_default(b200, "mlx5_10").await;
    // Storage has the rails' board.
    assert_default(tree(&[("x", 7, 1), ("x", 1, 2), ("x", 1, 3)]), "ib1").await;
    // The commonest board is mostly without cables.
    let uncabled = [("x", 7, 1), ("x", 0, 2), ("x", 0, 3), ("y", 1, 4), ("y", 1, 5)];
    assert_default(tree(&uncabled), "ib3").await;
    // A bridge that weft does not know has four functions on one card.
    let bridge = [("x", 7, 1), ("x", 7, 1), ("x", 7, 1), ("x", 7, 1), ("y", 1, 2), ("y", 1, 3)];
    assert_default(tree(&bridge), "ib4").await;
    // Each rail is a subnet.
    let rails = [("x", 7, 1), ("x", 7, 2), ("y", 1, 3), ("y", 2, 4), ("y", 3, 5), ("y", 4, 6)];
    assert_default(tree(&rails), "ib2").await;
    // The rails are of two generations, and both fabrics' boards are as common.
    assert_default(tree(&[("x", 7, 1), ("y", 1, 2), ("z", 1, 3)]), "ib1").await;
}
