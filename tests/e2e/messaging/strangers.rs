//! Callers that are not weft, or that stop halfway.

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use super::*;

async fn call(address: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(bytes).await.unwrap();
    socket
}

async fn hung_up(mut socket: TcpStream) {
    // A reset is as good as an end.
    let _ = in_time("weftd to hang up", socket.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn garbage_is_dropped_and_counted() {
    let (a, b) = pair().await;
    let there = address(&b).await;
    let garbage: [&[u8]; 6] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"WFTB\x01\xff\xff\xff",
        b"WFTD\xff\xff\xff\xff",
        b"WFTB\x01\0\0\x03abc",
        b"WFTD\x01\0\0\x03abc",
        &noise(2000),
    ];
    for bytes in garbage {
        hung_up(call(&there, bytes).await).await;
    }
    metric(&b, "weft_streams_dropped_total", &[], 6).await;

    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    for length in [1, 11, 12, 100, 1472, 9000] {
        socket.send_to(&noise(length), &there).await.unwrap();
    }
    metric(&b, "weft_ud_packets_dropped_total", &[], 6).await;
    a.api().send_message("b", 0, "unharmed").await.unwrap();
    assert_eq!(b.api().messaging_status().await.peer_count, 1);
}

#[tokio::test]
async fn stalled_streams_hold_nobody_up_and_give_their_engines_back() {
    let (a, b) = tokio::join!(node("a").start(), node("b").start());
    let there = address(&b).await;
    let halves: [&[u8]; 4] = [b"", b"WF", b"WFTB\x01\0\x0f\xffhalf", b"WFTD\x01\0\x0f\xffhalf"];
    let mut stalled = Vec::new();
    for bytes in halves.iter().cycle().take(100) {
        stalled.push(call(&there, bytes).await);
    }
    a.api().add_peer("b", &there).await.unwrap();
    a.api().send_message("b", 0, noise(1 << 20)).await.unwrap();

    join_all(stalled.into_iter().map(hung_up)).await;
    metric(&b, "weft_streams_dropped_total", &[], 100).await;
    let metrics = b.metrics().await;
    assert_eq!(metrics.value("weft_stream_pool_engines", &[("state", "lent")]), Some(0.0));
    hung_up(call(&there, b"WFTB\x01\0\0\x03abc").await).await;
    let loans = |metrics: &crate::harness::Metrics, engine| {
        metrics.value("weft_stream_pool_loans_total", &[("engine", engine)]).unwrap()
    };
    assert!(loans(&b.metrics().await, "reused") > loans(&metrics, "reused"));
}
