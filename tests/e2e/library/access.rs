use weft::*;

use super::{Lab, order, target::SMALL_LEN};
use crate::conformance::noise;

fn denied<T>(denial: Denial) -> Result<T, TransferError> {
    Err(TransferError::Denied(denial))
}

pub(super) async fn a_refused_access_fails_alone_and_changes_no_byte(lab: Lab) {
    let (connection, bystander) = (lab.connect("main"), lab.connect("main").region("data"));
    let region = |name| connection.region(name);
    let (end, add) = (SMALL_LEN as u64, Atomic::Add(1_u64));
    let past_the_end = || Denial::OutOfBounds { region_len: end };
    assert_eq!(region("small").put(end - 1, "xy").await, denied(past_the_end()));
    assert_eq!(region("small").put(0, noise(1, 100 << 10)).await, denied(past_the_end()));
    assert_eq!(region("small").get(u64::MAX, 2).await, denied(past_the_end()));
    assert_eq!(region("small").atomic(end, add).await, denied(past_the_end()));
    assert_eq!(region("small").atomic(4, add).await, denied(Denial::Misaligned));
    assert_eq!(region("read-only").put(0, "x").await, denied(Denial::NoRight));
    assert_eq!(region("read-only").atomic(0, add).await, denied(Denial::NoRight));
    assert_eq!(region("write-only").get(0, 1).await, denied(Denial::NoRight));
    assert_eq!(region("private").put(0, "x").await, denied(Denial::NoSuchRegion));
    assert_eq!(lab.connect("other").region("private").get(0, 1).await.unwrap(), [0][..]);
    if lab.transport == Transport::Verbs {
        assert_eq!(region("on-the-cpu").atomic(0, add).await, denied(Denial::AtomicsElsewhere));
    }

    // On verbs this side still has the released region's key, so it is the device that refuses.
    region("data").get(0, 1).await.unwrap();
    region("fleeting").get(0, 1).await.unwrap();
    order(&connection, "release fleeting").await;
    let (before, refused, after) = (
        region("data").atomic(0, add),
        region("fleeting").put(0, "x"),
        region("data").atomic(0, add),
    );
    let beside = bystander.put(8, "unharmed");
    assert_eq!(
        (before.await, refused.await, after.await),
        (Ok(0), denied(Denial::NoSuchRegion), Ok(1))
    );
    assert_eq!((beside.await, bystander.atomic(0, add).await), (Ok(()), Ok(2)));

    region("fleeting").put(0, "x").detach().unwrap();
    assert_eq!(
        (connection.flush().await, connection.flush().await),
        (denied(Denial::NoSuchRegion), Ok(()))
    );
    for name in ["small", "read-only", "private", "on-the-cpu", "fleeting"] {
        assert!(order(&connection, &format!("read {name}")).await == vec![0; SMALL_LEN], "{name}");
    }

    order(&connection, "release small").await;
    order(&connection, "register small").await;
    region("small").put(0, "the name's new region").await.unwrap();
    assert!(order(&connection, "read small").await == vec![0; SMALL_LEN], "its old one");
}

pub(super) async fn an_outgoing_connection_grants_to_its_own_peer_alone(lab: Lab) {
    let (trusted, other) = (lab.connect("main"), lab.connect("main"));
    let (mine, grantee) = (
        lab.node.register(RegionOptions::new("mine", 8)).unwrap(),
        Grantee::Connection(trusted.id()),
    );
    lab.node.grant("mine", &grantee, Rights::WRITE).unwrap();
    assert_eq!(order(&other, "put-back mine").await, "Err(Denied(NoSuchRegion))");
    assert_eq!(mine.read(0, 4).unwrap(), [0; 4][..]);
    assert_eq!(order(&trusted, "put-back mine").await, "Ok(())");
    assert_eq!(mine.read(0, 4).unwrap(), "back");

    mine.write(0, b"kept").unwrap();
    lab.node.grant("mine", &grantee, Rights::READ).unwrap();
    assert_eq!(order(&trusted, "put-back mine").await, "Err(Denied(NoRight))");
    assert_eq!(
        (mine.read(0, 4).unwrap(), mine.info().grants),
        ("kept".into(), vec![(grantee, Rights::READ)])
    );
    trusted.close().await;
    assert_eq!(mine.info().grants, []);
}

pub(super) async fn puts_gets_and_atomics_need_nothing_of_the_peers_cpu(lab: Lab) {
    let (data, payload) = (lab.connect("main").region("data"), noise(4, 100 << 10));
    data.get(0, 1).await.unwrap();
    lab.signal_target("STOP").await;
    data.put(8, payload.clone()).await.unwrap();
    assert!(data.get(8, payload.len()).await.unwrap() == payload);
    assert_eq!(data.atomic(0, Atomic::Add(5_u64)).await, Ok(0));
    assert_eq!(data.atomic(0, Atomic::Xor(1_u32)).await, Ok(5));
}
