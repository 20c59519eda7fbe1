//! The choice of a partition, from the table that OpenSM writes. ibsim has no verbs, so no message
//! is sent: the doctor reports the choice, and the SA shows whether it has a path.

use weft_proto::v1::{PathFailureCause, ResolvePathsRequest};

use super::{
    PORT,
    lab::{Fabric, gid},
};
use crate::{
    doctor::{diagnose, found},
    harness::Daemon,
    sa::client::{Port, outcome},
};

/// Without a rule for the default partition, OpenSM makes hosts limited members of it.
const PARTITIONS: &str = "Jobs=0x0010 : ALL=full;\nTenant=0x0020 : ALL=full;\n";

/// The P_Key that the doctor approves of, and its findings about P_Keys.
async fn choice(daemon: &Daemon) -> (Option<u32>, Vec<String>) {
    let diagnosis = diagnose(daemon).await;
    let pkey = diagnosis.passed.iter().find_map(|check| {
        let digits = check.message.strip_prefix("its P_Key for messages and probes is 0x")?;
        u32::from_str_radix(digits, 16).ok()
    });
    (pkey, found(&diagnosis, &["pkey.", "sa."]))
}

/// The P_Key of the SA's path to another host.
async fn path_with(daemon: &Daemon, pkey: u32) -> Result<u32, PathFailureCause> {
    let port = Port(daemon, PORT);
    let request = ResolvePathsRequest { pkey: Some(pkey), ..port.uncached([gid(9)]) };
    outcome(&port.call(request).await[0]).map(|path| path.pkey)
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn a_limited_member_of_the_default_partition_uses_one_that_has_paths() {
    let fabric = Fabric::with_partitions([2, 4, 4], PARTITIONS).await;
    let mut daemon = fabric.daemon().await;
    assert_eq!(path_with(&daemon, 0x7fff).await, Err(PathFailureCause::NoPath));
    assert_eq!(choice(&daemon).await, (Some(0x8010), vec![]));
    assert_eq!(path_with(&daemon, 0x8010).await, Ok(0x8010));
    daemon.terminate().await;

    let mut daemon = fabric.builder().config("messaging.pkey = 0x0020").start().await;
    assert_eq!(choice(&daemon).await, (Some(0x8020), vec![]));
    assert_eq!(path_with(&daemon, 0x8020).await, Ok(0x8020));
    daemon.terminate().await;

    for (pkey, finding) in [("0x7fff", "pkey.limited"), ("0x8030", "pkey.missing")] {
        let mut daemon = fabric.builder().set("messaging.pkey", pkey).start().await;
        assert_eq!(choice(&daemon).await, (None, vec![format!("{finding} {PORT}")]));
        daemon.terminate().await;
    }

    let elsewhere = fabric.builder().set("messaging.pkey", "0x8030").set("messaging.ports", "none");
    assert_eq!(choice(&elsewhere.start().await).await.1, [""; 0]);
}
