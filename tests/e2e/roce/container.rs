//! Locked memory, for a weftd that is confined as the Helm chart confines it.

use weft_proto::v1::{grant::Grantee, *};

use super::{here, target};
use crate::{
    conformance::Pair,
    harness::{
        ALL_RIGHTS, Daemon, binary,
        container::{Identity, LAUNCHER, LOCK_LIMIT},
    },
};

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_pods_user_locks_a_large_region_through_the_launcher_and_not_without() {
    const LENGTH: u64 = 64 << 20;
    // As in the image. The guest's files are thrown away.
    let launcher = format!("/usr/bin/{}", LAUNCHER[0]);
    here(&format!("cp /usr/bin/setpriv {launcher}; setcap cap_ipc_lock=ep {launcher}")).await;
    let folders: Vec<_> = binary("weftd").ancestors().map(|it| format!("{it:?}")).collect();
    here(&format!("chmod o+x {}", folders.join(" "))).await;
    let identity = Identity { user: 65532, capabilities: vec!["IPC_LOCK".into()] };
    let confined = |launcher: &[&str]| {
        let limit = ["prlimit".into(), format!("--memlock={LOCK_LIMIT}")];
        let launcher = launcher.iter().map(|&word| word.into());
        let prefix = limit.into_iter().chain(identity.setpriv()).chain(launcher);
        Daemon::builder().owned_by(identity.user).prefix(prefix)
    };

    let pair = Pair::start_with(Transport::Verbs, confined(&LAUNCHER)).await;
    let listener = pair.listener(Policy::Accept);
    let grantee = Grantee::Listener(listener.name.clone());
    let (near, _) = pair.connect_to(pair.listen(listener).await).await;
    pair.server.create_region("large", LENGTH, "").await.unwrap();
    pair.server.grant("large", grantee, ALL_RIGHTS).await.unwrap();
    pair.client.put(&near, "large", LENGTH - 4, "last").await.unwrap();
    assert_eq!(pair.client.get(&near, "large", LENGTH - 4, None).await.unwrap(), b"last");
    let locked = pair.daemon.metrics().await.value("weft_process_locked_memory_bytes", &[]);
    assert!(locked.unwrap() > LENGTH as f64, "{locked:?}");

    let plain = confined(&[]).start().await;
    let address = plain.api().listen(pair.listener(Policy::Accept)).await.unwrap().address;
    pair.client.connect(target(&address, Transport::Verbs)).await.unwrap_err();
    let event = plain.event(|event| event.kind == "request.rejected").await;
    assert!(event.message.contains("the limit is 65536 bytes"), "{event:?}");
}
