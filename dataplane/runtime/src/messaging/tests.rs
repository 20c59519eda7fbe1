use std::{net::UdpSocket, time::Duration};

use bytes::Bytes;

use super::*;
use crate::{BindErrorKind, Error, Worker, WorkerConfig};

fn config(name: &str, listen: &str) -> Config {
    Config::new(name, listen.parse().unwrap())
}

pub(super) async fn try_start(config: Config) -> Result<(Worker, Address), Error> {
    let worker = Worker::start(WorkerConfig::default())?;
    let address =
        worker.run(async |node| node.start_messaging(config).map(|it| it.address())).await??;
    Ok((worker, address))
}

pub(super) async fn on<T: Send + 'static, F: Future<Output = T> + 'static>(
    worker: &Worker,
    job: impl FnOnce(Messenger) -> F + Send + 'static,
) -> T {
    let job = worker.run(|node| job(node.messenger().unwrap()));
    tokio::time::timeout(Duration::from_secs(120), job).await.unwrap().unwrap()
}

/// Alpha, which has the peer beta, and beta.
async fn pair(listen: &str) -> (Worker, Worker) {
    let (alpha, _) = try_start(config("alpha", listen)).await.unwrap();
    let (beta, address) = try_start(config("beta", listen)).await.unwrap();
    on(&alpha, async |it| it.add_peer("beta", address, None).unwrap()).await;
    (alpha, beta)
}

pub(super) fn tagged(tag: u64) -> SendOptions {
    SendOptions { tag, timeout: Duration::from_secs(100), ..SendOptions::default() }
}

pub(super) fn data(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

#[tokio::test]
async fn messages_of_every_size_arrive_in_order_over_udp() {
    const LENGTHS: [usize; 6] = [0, 1, 8900, 9000, 8 << 20, 70_000];
    for listen in ["127.0.0.1:0", "[::1]:0"] {
        let (alpha, beta) = pair(listen).await;
        on(&alpha, async |it| {
            for sending in LENGTHS.map(|length| it.send("beta", tagged(0), [data(length)]).unwrap())
            {
                sending.await.unwrap();
            }
            let mut options = PingOptions::default();
            (options.route, options.timeout) = (Some(Route::Udp), Duration::from_secs(100));
            assert_eq!(it.ping("beta", options).unwrap().await.unwrap().route, Route::Udp);
        })
        .await;
        on(&beta, async |it| {
            for length in LENGTHS {
                assert!(it.receive(0, None).await.unwrap().data == data(length));
            }
            assert_eq!((it.status().inbox_bytes, it.peer("alpha").unwrap().learned), (0, true));
        })
        .await;
    }
}

#[tokio::test]
async fn a_dropped_claim_goes_to_a_receiver_that_waits() {
    let (alpha, beta) = pair("127.0.0.1:0").await;
    on(&alpha, async |it| it.send("beta", tagged(7), [data(9)]).unwrap().await.unwrap()).await;
    on(&beta, async |it| {
        let claim = it.claim(0, None).await.unwrap();
        let (message, ()) = tokio::join!(biased; it.receive(0, Some(7)), async { drop(claim) });
        assert_eq!(message.unwrap().data, data(9));
        assert!(it.driver().receivers.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_dropped_send_is_cancelled() {
    let (alpha, beta) = pair("127.0.0.1:0").await;
    on(&alpha, async |it| {
        drop(it.send("beta", tagged(1), []).unwrap());
        it.send("beta", tagged(2), []).unwrap().await.unwrap();
        assert_eq!(it.status().counters.messages_cancelled, 1);
    })
    .await;
    assert_eq!(on(&beta, async |it| it.receive(0, None).await).await.unwrap().tag, 2);
}

#[tokio::test]
async fn stopping_drains_and_then_says_goodbye() {
    let (alpha, beta) = pair("127.0.0.1:0").await;
    let mut events = on(&beta, async |it| it.events()).await;
    on(&alpha, async |it| {
        let sending = it.send("beta", tagged(1), [data(1 << 20)]).unwrap();
        let (nothing, ()) = tokio::join!(it.receive(0, None), it.stop(Duration::from_secs(100)));
        assert!(nothing.is_none() && sending.await.is_ok());
        assert_eq!(it.send("beta", tagged(2), []).unwrap_err(), CallError::Stopping);
    })
    .await;
    let left = async {
        let is_goodbye =
            |event| matches!(event, Event::Peer { change: PeerChange::Ended(Failure::Left), .. });
        while !is_goodbye(events.next().await.unwrap().unwrap()) {}
    };
    tokio::time::timeout(Duration::from_secs(120), left).await.unwrap();
}

#[tokio::test]
async fn without_a_key_everything_stays_on_loopback() {
    let mut with_port = config("alpha", "127.0.0.1:0");
    with_port.ports = Some(vec!["mlx5_0:1".parse().unwrap()]);
    for config in [config("alpha", "192.0.2.1:0"), with_port] {
        assert!(matches!(try_start(config).await, Err(Error::Invalid { field: "keys", .. })));
    }
    let (alpha, _) = try_start(config("alpha", "127.0.0.1:0")).await.unwrap();
    for (address, error) in
        [("192.0.2.1:1", CallError::NeedsKey), ("127.0.0.1:0", CallError::InvalidAddress)]
    {
        let added = on(&alpha, async move |it| it.add_peer("beta", address.parse().unwrap(), None));
        assert_eq!(added.await, Err(error));
    }
}

#[tokio::test]
async fn a_port_that_is_taken_on_udp_alone_is_in_use() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let error =
        try_start(config("alpha", &taken.local_addr().unwrap().to_string())).await.unwrap_err();
    assert!(
        matches!(&error, Error::Bind(error) if error.kind == BindErrorKind::AddressInUse),
        "{error}"
    );
}

#[tokio::test]
async fn the_last_key_stays_while_a_peer_is_beyond_loopback() {
    let mut keyed = config("alpha", "127.0.0.1:0");
    keyed.keys = format!("1 {:032}", 0).parse().unwrap();
    let (alpha, _) = try_start(keyed).await.unwrap();
    on(&alpha, async |it| {
        // Adding a peer dials nothing.
        it.add_peer("beta", "192.0.2.1:1".parse().unwrap(), None).unwrap();
        let refused = it.set_keys(Keyring::default());
        assert!(matches!(refused, Err(Error::Invalid { field: "keys", .. })));
        it.remove_peer("beta").unwrap();
        it.set_keys(Keyring::default()).unwrap();
    })
    .await;
}

#[tokio::test]
async fn an_answer_that_is_dropped_before_it_is_awaited_never_leaves() {
    let (alpha, beta) = pair("127.0.0.1:0").await;
    let answer = on(&beta, async |it| {
        for _ in 0..100 {
            it.receive(0, None).await.unwrap();
            drop(it.send("alpha", tagged(1), []).unwrap());
            it.send("alpha", tagged(2), []).unwrap().await.unwrap();
        }
    });
    let ask = on(&alpha, async |it| {
        for _ in 0..100 {
            it.send("beta", tagged(0), []).unwrap().await.unwrap();
            assert_eq!(it.receive(0, None).await.unwrap().tag, 2);
        }
    });
    tokio::join!(answer, ask);
}
