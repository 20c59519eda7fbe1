//! Messages between peers, and the record of what became of each.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    time::Instant,
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tonic::Status;
use weft_proto::v1::{ReceiveMessagesRequest, ReceiveMessagesResponse, SendMessageRequest};

use super::{
    Soak,
    node::{Generation, Link, Node},
};
use crate::harness::{error_metadata, millis, noise};

/// Senders on each link. Each waits for one message at a time, so its own have an order.
const SENDERS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Delivered,
    MayArrive,
    NeverArrives,
}

#[derive(Debug)]
struct Entry {
    sender: usize,
    length: usize,
    verdict: Verdict,
    /// Its id, and the receiving daemon's generation when it was last received.
    arrived: Option<(String, Generation)>,
}

/// A link's messages, by tag.
#[derive(Default)]
pub(super) struct Ledger {
    entries: RefCell<Vec<Entry>>,
    /// For each sender.
    latest_arrival: [Cell<Option<usize>>; SENDERS],
}

impl Ledger {
    fn arrive(&self, link: &Link, message: &ReceiveMessagesResponse) {
        let (tag, mut entries) = (message.tag as usize, self.entries.borrow_mut());
        let entry = &mut entries[tag];
        let before = self.latest_arrival[entry.sender].replace(Some(tag));
        // Only a kill comes between a message and its acknowledgement.
        let is_repeat = entry.arrived.as_ref().is_some_and(|(id, generation)| {
            *id == message.id && before == Some(tag) && !link.to.is_still(*generation)
        });
        assert!(before < Some(tag) || is_repeat, "{link}: message {tag} came after {before:?}");
        assert!(message.data == noise(entry.length), "{link}: message {tag} was damaged");
        entry.arrived = Some((message.id.clone(), link.to.generation()));
    }

    /// A message that has not done as its sender was told.
    pub(super) fn problem(&self, link: &Link) -> Option<String> {
        for (tag, entry) in self.entries.borrow().iter().enumerate().rev() {
            let is_sound = match entry.verdict {
                Verdict::Delivered => entry.arrived.is_some(),
                Verdict::MayArrive => true,
                Verdict::NeverArrives => entry.arrived.is_none(),
            };
            if !is_sound {
                return Some(format!("{link}: message {tag} is {entry:?}"));
            }
        }
        None
    }
}

impl Soak {
    pub(super) async fn send_messages(&self, link: &Link) {
        let sender = async |sender| {
            while self.pause(link.pace()).await {
                self.send_message(link, sender).await;
            }
        };
        join_all((0..SENDERS).map(sender)).await;
    }

    async fn send_message(&self, link: &Link, sender: usize) {
        let (Link { from, to, ledger, .. }, payload) = (link, self.payload());
        let (tag, length) = (ledger.entries.borrow().len(), payload.len());
        let verdict = Verdict::MayArrive;
        let entry = Entry { sender, length, verdict, arrived: None };
        ledger.entries.borrow_mut().push(entry);

        // Some run out of time at about the moment of their delivery.
        let timeout = millis(1 + self.below(3) as u64).filter(|_| self.below(8) == 0);
        let (peer, generation, began) = (to.name.into(), from.generation(), Instant::now());
        let first = SendMessageRequest { peer, tag: tag as u64, timeout, ..Default::default() };
        let verdict = match from.api().send_message_with(first, payload).await {
            Ok(route) => {
                link.delivered.set(link.delivered.get().max(Some(began)));
                self.tally.count(&format!("messages delivered: {:?}", route.kind()));
                from.tally.count("delivered");
                from.tally.add("delivered bytes", length as u64);
                Verdict::Delivered
            }
            Err(status) => {
                self.tally.failure(from, generation, &status);
                if from.is_still(generation) {
                    verdict_of(from, &status)
                } else {
                    Verdict::MayArrive
                }
            }
        };
        ledger.entries.borrow_mut()[tag].verdict = verdict;
    }

    pub(super) async fn receive_messages(&self, node: &Node) {
        loop {
            let generation = node.generation();
            let Err(status) = self.subscribe(node).await;
            assert!(!node.is_still(generation), "{}: {status:?}", node.name);
            sleep(self.plan.pause).await;
        }
    }

    async fn subscribe(&self, node: &Node) -> Result<Infallible, Status> {
        let request = ReceiveMessagesRequest { subscribe: true, ..Default::default() };
        let mut receiver = node.api().receiver(request).await?;
        loop {
            let message = receiver.take().await?;
            let is_its =
                |link: &&Link| link.from.name == message.origin && link.to.name == node.name;
            let link = self.links.iter().find(is_its).unwrap();
            link.ledger.arrive(link, &message);
            node.tally.count("received");
            node.tally.add("received bytes", message.length);
        }
    }
}

fn verdict_of(from: &Node, status: &Status) -> Verdict {
    // Only a message that reached the outbox has its peer named.
    if error_metadata(status, "peer").is_some() {
        from.tally.count("undelivered");
    }
    match error_metadata(status, "may_arrive").as_deref() {
        Some("true") => Verdict::MayArrive,
        _ => Verdict::NeverArrives,
    }
}
