//! `kill -9` of senders and receivers, at seeded random moments.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{sync::watch, task::yield_now};

use tonic::Status;
use tonic_types::StatusExt;

use super::{
    crashes::{pause_within, plan},
    *,
};
use crate::{harness::noise, messaging::pair};

/// Each sends on a channel of its own, one message at a time, so that its messages have an order.
const SENDERS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Confirmed,
    InDoubt,
    Refused,
}

/// One channel's messages. A message's tag is its place in `sent`.
#[derive(Default)]
struct Ledger {
    sent: RefCell<Vec<Verdict>>,
    received: RefCell<Vec<u64>>,
}

#[derive(Default)]
struct Trial {
    ledgers: [Ledger; SENDERS as usize],
    /// The channel and tag of each id, and of each sequence.
    by_id: RefCell<HashMap<String, (u32, u64)>>,
    by_sequence: RefCell<HashMap<u32, (u32, u64)>>,
    repeats: Cell<u64>,
}

fn length(tag: u64) -> usize {
    [0, 100, 1000, 20_000, 100_000][tag as usize % 5]
}

/// A daemon that is killed says nothing.
fn never_arrives(status: &Status) -> bool {
    let info = status.get_details_error_info();
    info.is_some_and(|info| info.metadata.get("may_arrive").is_some_and(|it| it == "false"))
}

impl Trial {
    async fn send(&self, api: &Api, channel: u32) -> Verdict {
        let sent = &self.ledgers[channel as usize].sent;
        let tag = sent.borrow().len() as u64;
        sent.borrow_mut().push(Verdict::InDoubt);
        let first = SendMessageRequest { peer: "b".into(), channel, tag, ..Default::default() };
        let verdict = match api.send_message_with(first, noise(length(tag))).await {
            Ok(_) => Verdict::Confirmed,
            Err(it) if never_arrives(&it) => Verdict::Refused,
            Err(_) => Verdict::InDoubt,
        };
        sent.borrow_mut()[tag as usize] = verdict;
        verdict
    }

    fn note(&self, message: ReceiveMessagesResponse) {
        let ReceiveMessagesResponse { id, sequence, channel, tag, data, .. } = message;
        assert!(data == noise(length(tag)), "message {tag} of channel {channel} was damaged");
        let earlier = self.by_id.borrow_mut().insert(id, (channel, tag));
        assert_eq!(earlier, self.by_sequence.borrow_mut().insert(sequence, (channel, tag)));
        let mut received = self.ledgers[channel as usize].received.borrow_mut();
        if earlier.is_some() {
            assert_eq!((earlier, received.last()), (Some((channel, tag)), Some(&tag)));
            self.repeats.set(self.repeats.get() + 1);
        } else {
            assert!(received.last() < Some(&tag), "{tag} came after {:?}", received.last());
            received.push(tag);
        }
    }

    /// Until the daemon is killed.
    async fn receive(&self, api: &Api, channel: u32) {
        let request = ReceiveMessagesRequest { channel, subscribe: true, ..Default::default() };
        let Ok(mut receiver) = api.receiver(request).await else { return };
        while let Ok(Some(message)) = receiver.read().await {
            self.note(message);
            receiver.acknowledge().await;
        }
    }
}

#[tokio::test]
async fn no_confirmed_message_is_lost_to_kills_of_its_sender_or_its_receiver() {
    let (rounds, mut random) = plan();
    let (mut a, mut b) = pair().await;
    let (trial, mut kills) = (Trial::default(), [0; 2]);

    for _ in 0..rounds {
        let (sender, receiver) = (a.api(), b.api());
        let (confirmed, is_killed) = (watch::Sender::new(0), Cell::new(false));
        let sends = join_all((0..SENDERS).map(async |channel| {
            while !is_killed.get() {
                if trial.send(&sender, channel).await == Verdict::Confirmed {
                    confirmed.send_modify(|count| *count += 1);
                }
                yield_now().await;
            }
        }));
        // The other channels' messages go to the disk, and wait there for a later round.
        let read: Vec<_> = (0..SENDERS).filter(|_| random.bool()).collect();
        let receives = join_all(read.iter().map(|&channel| trial.receive(&receiver, channel)));
        let kill = async {
            let (enough, mut count) = (random.u32(1..=100), confirmed.subscribe());
            in_time("messages", count.wait_for(|&count| count >= enough)).await.map(drop).unwrap();
            pause_within(Duration::from_millis(2), &mut random);
            is_killed.set(true);
            let side = random.usize(..2);
            let victim = if side == 0 { &mut a } else { &mut b };
            victim.kill().await;
            victim.restart().await;
            kills[side] += 1;
        };
        tokio::select! {
            _ = async { tokio::join!(sends, kill) } => {}
            _ = async { tokio::join!(receives, std::future::pending::<()>()) } => {}
        }
        // A receiver that has been dropped may hold a message for a moment longer.
        eventually("the receivers to end", async || {
            let request = ListChannelsRequest::default();
            let listed = b.api().messaging().list_channels(request).await.unwrap().into_inner();
            let held: u64 = listed.channels.iter().map(|it| it.message_count).sum();
            (b.api().messaging_status().await.inbox?.message_count == held).then_some(())
        })
        .await;
    }

    let mut total = 0;
    for (channel, Ledger { sent, received }) in (0..).zip(&trial.ledgers) {
        while trial.send(&a.api(), channel).await != Verdict::Confirmed {}
        let last = sent.borrow().len() as u64 - 1;
        while received.borrow().last() != Some(&last) {
            let request = ReceiveMessagesRequest { channel, ..Default::default() };
            trial.note(b.api().receive_message_with(request).await.unwrap());
        }
        for (tag, verdict) in (0..).zip(sent.borrow().iter()) {
            let has_arrived = received.borrow().binary_search(&tag).is_ok();
            let is_sound =
                *verdict == Verdict::InDoubt || has_arrived == (*verdict == Verdict::Confirmed);
            assert!(is_sound, "message {tag} of channel {channel} was {verdict:?}");
            total += u64::from(*verdict == Verdict::Confirmed);
        }
    }
    println!(
        "{} kills of the sender and {} of the receiver: {total} confirmed messages were received in \
         order, and {} came twice",
        kills[0],
        kills[1],
        trial.repeats.get()
    );
}
