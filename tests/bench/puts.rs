//! Prints the bytes a second of puts on verbs from one reused buffer, with 16 under way.
//!
//!   puts ADDRESS REGION SIZE COUNT
//!
//! A tenth of COUNT comes first and is not timed, as in `weftctl bench`.

use std::{collections::VecDeque, env, error::Error, time::Instant};

use weft::{
    Bytes, ConnectOptions, PollMode, RemoteRegion, TransferError, Transport, Worker, WorkerConfig,
};

const WINDOW: usize = 16;

async fn put(region: &RemoteRegion, payload: &Bytes, count: usize) -> Result<(), TransferError> {
    let mut under_way = VecDeque::new();
    for _ in 0..count {
        if under_way.len() == WINDOW
            && let Some(oldest) = under_way.pop_front()
        {
            oldest.await?;
        }
        under_way.push_back(region.put(0, payload.clone()));
    }
    futures_util::future::try_join_all(under_way).await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, region, size, count] = <[String; 5]>::try_from(Vec::from_iter(env::args()))
        .map_err(|_| "usage: puts ADDRESS REGION SIZE COUNT")?;
    let (size, count): (usize, usize) = (size.parse()?, count.parse()?);
    let mut options = ConnectOptions::new(address.parse()?);
    options.transports = vec![Transport::Verbs];
    let mut config = WorkerConfig::default();
    // It may share a core with its peer.
    config.poll = PollMode::Sleep;
    let worker = Worker::start(config)?;
    let elapsed = worker.run(async move |node| {
        let (region, payload) = (node.connect(options)?.region(&region), vec![1; size].into());
        put(&region, &payload, count.div_ceil(10)).await?;
        let start = Instant::now();
        put(&region, &payload, count).await?;
        Ok::<_, weft::Error>(start.elapsed())
    });
    println!("{:.0}", (size * count) as f64 / elapsed.await??.as_secs_f64());
    Ok(())
}
