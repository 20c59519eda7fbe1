//! The API as an outside client sees it, with nothing but reflection to go by.

use serde_json::{Value, json};

use crate::harness::{Daemon, command, eventually, run};

async fn grpcurl(daemon: &Daemon, method: &str, request: Value) -> Value {
    let addresses = daemon.describe().await.grpc_addresses;
    let tcp = addresses.iter().find(|address| !address.starts_with("unix:")).unwrap();
    let mut grpcurl = command("grpcurl");
    grpcurl.args(["-plaintext", "-d", &request.to_string(), tcp, &format!("weft.v1.{method}")]);
    serde_json::from_str(&run(&mut grpcurl).await.succeeded()).unwrap()
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_manages_a_daemon_with_reflection_alone() {
    let daemon = Daemon::builder().args(["--grpc", "127.0.0.1:0", "--simulate-subnet", "4"]);
    let daemon = daemon.start().await;
    let call = async |method, request| grpcurl(&daemon, method, request).await;

    let listener = json!({
        "name": "door", "address": "127.0.0.1:0", "policy": "POLICY_MANUAL", "decisionTimeout": "59s"
    });
    let created = call("ListenerService/CreateListener", json!({"listener": listener})).await;
    let address = &created["listener"]["address"];
    let connect = json!({"address": address, "noWait": true, "timeout": "120s"});
    call("ConnectionService/CreateConnection", connect).await;

    let request = eventually("the request", async || {
        call("ListenerService/ListConnectionRequests", json!({})).await["requests"].get(0).cloned()
    });
    let reject = json!({"id": request.await["id"], "reason": "not today"});
    call("ListenerService/RejectConnectionRequest", reject).await;

    let failed = eventually("the client to fail", async || {
        let filter = json!({"states": ["CONNECTION_STATE_FAILED"]});
        call("ConnectionService/ListConnections", filter).await["connections"].get(0).cloned()
    });
    assert_eq!(failed.await["end"]["rejectReason"], "not today");

    call("SaService/UpdateSaSettings", json!({"settings": {"depth": {"fixed": 24}}})).await;
    assert_eq!(call("SaService/ListSaPorts", json!({})).await["ports"][0]["depth"], 24);
}
