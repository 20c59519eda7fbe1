//! Four clients append to a log in a server's memory, which takes no part until each says that it is
//! done. A client reserves its place with an atomic, and writes its line with a put.
//!
//! ```console
//! $ cargo run -p weft --example shared_log               # over TCP, on loopback
//! $ cargo run -p weft --example shared_log 192.0.2.1:0   # over verbs, if a device has that address
//! ```

use weft::{
    Address, Atomic, Atomics, BindingState, ConnectOptions, Error, Grantee, ListenerOptions, Node,
    RegionOptions, Rights, Transport, Worker, WorkerConfig,
};

const CLIENTS: usize = 4;
const LOG: &str = "log";
/// The log's first word counts the bytes that follow it.
const HEADER: usize = 8;
/// The handler to which clients report that they are done.
const DONE: u16 = 1;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let address = std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:0").parse()?;
    let server = Worker::start(WorkerConfig::default())?;
    let address = server.run(async |node| open_log(&node, address)).await??;

    // These would be processes on other nodes.
    for number in 1..=CLIENTS {
        let (client, address) = (Worker::start(WorkerConfig::default())?, address.clone());
        client
            .run(move |node| append(node, address, format!("client {number} was here\n")))
            .await??;
    }
    print!("{}", server.run(read_log).await??);
    Ok(())
}

fn open_log(node: &Node, address: Address) -> Result<Address, Error> {
    let listener = node.listen(ListenerOptions::new("writers", address))?;
    let verbs = listener.bindings.iter().find(|binding| {
        binding.transport == Transport::Verbs && binding.state == BindingState::Bound
    });

    // Atomics go through one device, or through the CPU: choose the one that the clients will use.
    let mut options = RegionOptions::new(LOG, 4096);
    options.atomics =
        verbs.and_then(|binding| binding.device.clone()).map_or(Atomics::Cpu, Atomics::Device);
    node.register(options)?;
    // Whoever can reach the listener may append. With a cluster key, `grant` would keep others out.
    node.grant_public(
        LOG,
        &Grantee::Listener(listener.name),
        Rights { read: false, write: true, atomic: true },
    )?;
    Ok(listener.address)
}

async fn append(node: Node, server: Address, line: String) -> Result<(), Error> {
    let connection = node.connect(ConnectOptions::new(server))?;
    let log = connection.region(LOG);
    let place = log.atomic(0, Atomic::Add(line.len() as u64)).await?;
    log.put(HEADER as u64 + place, line).detach()?;

    // A message never overtakes a put, and the flush reports a failure of either.
    connection.send_active(DONE, "").detach()?;
    connection.flush().await?;
    connection.close().await;
    Ok(())
}

async fn read_log(node: Node) -> Result<String, Error> {
    let mut done = node.handler(DONE)?;
    for _ in 0..CLIENTS {
        let info = done.receive().await.connection.info();
        println!("{} is done, over {}", info.peer, info.transport);
    }
    let log = node.region(LOG)?;
    let len = log.read(0, HEADER)?.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
    Ok(String::from_utf8_lossy(&log.read(HEADER, len)?).into())
}
