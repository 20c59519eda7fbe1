//! Channels that nobody reads hold up no other.

use super::{storage::storing, *};

/// Host 1 has the smallest inbox.
fn cramped(hosts: usize) -> Network {
    cramped_with(hosts, false)
}

fn cramped_with(hosts: usize, stores_messages: bool) -> Network {
    let mut network = stopped(hosts, 0);
    network.hosts[1].config.stores_messages = stores_messages;
    network.hosts[1].config.inbox = 1 << 20;
    let mut network = network.started();
    (0..hosts).filter(|&host| host != 1).for_each(|host| network.add(host, 1));
    network
}

impl Network {
    fn send_on(&mut self, from: usize, channel: u32, length: usize) -> Result<SendId, CallError> {
        let (header, parts) = (MessageHeader::new(channel, 7), vec![data(7, length)]);
        self.call(from, |engine, now| engine.send(now, &name(1), header, parts, 10 * MINUTE))
    }

    fn set_awaited(&mut self, channel: u32, is_awaited: bool) {
        self.call(1, |engine, now| engine.set_awaited(|| now, (channel, None), is_awaited));
    }

    /// Lets a large message into a full inbox, for a receiver that then leaves without it.
    fn abandon_on(&mut self, channel: u32, claims: bool) -> SendId {
        let id = self.send_on(0, channel, 400_000).unwrap();
        self.set_awaited(channel, true);
        self.run(100 * MILLI);
        assert_eq!(self.channel(channel).messages, 1);
        self.set_awaited(channel, false);
        if claims {
            let message = self.call(1, |engine, _| engine.claim(channel, None)).unwrap();
            self.call(1, |engine, _| engine.put_back(&message));
        }
        id
    }

    /// Checks that a waiting receiver gets a new message within a few seconds.
    fn assert_reaches_receiver(&mut self, channel: u32, length: usize) {
        self.set_awaited(channel, true);
        let id = self.send_on(0, channel, length).unwrap();
        self.run(4 * SECOND);
        assert!(self.call(1, |engine, now| engine.receive(|| now, channel, None)).is_some());
        self.outcome(0, id).unwrap();
    }

    fn channel(&self, number: u32) -> ChannelStatus {
        self.engine(1).channels(number.checked_sub(1)).next().unwrap()
    }
}

#[test]
fn a_full_channel_leaves_room_for_another_even_from_the_same_sender() {
    for length in [1000, 100_000] {
        let mut network = cramped(4);
        for from in [0, 2] {
            let queued = std::iter::from_fn(|| network.send_on(from, 1, length).ok()).count();
            assert!(queued > 2000, "{queued}");
        }
        network.run(SECOND);
        assert_eq!(network.channel(1).waiting_senders, 2);
        for from in [3, 0] {
            let id = network.send_on(from, 2, length).unwrap();
            network.outcome(from, id).unwrap();
        }
    }
}

#[test]
fn a_waiting_receiver_gets_its_messages_however_many_channels_are_full() {
    for (length, tag) in [(60_000, None), (800_000, Some(7))] {
        let mut network = cramped(2);
        (1..20).for_each(|channel| _ = network.send_on(0, channel, length).unwrap());
        let ids = [(); 3].map(|()| network.send_on(0, 99, length).unwrap());
        network.run(SECOND);
        network.call(1, |engine, now| engine.set_awaited(|| now, (99, Some(8)), true));
        network.run(SECOND);
        assert_eq!(network.channel(99).messages, 0, "that receiver waits for another tag");

        network.call(1, |engine, now| engine.set_awaited(|| now, (99, tag), true));
        for id in ids {
            network.run(SECOND);
            assert_eq!(network.channel(99).messages, 1, "one at a time passes the limit");
            network.call(1, |engine, now| engine.receive(|| now, 99, tag)).unwrap();
            network.outcome(0, id).unwrap();
        }
    }
}

#[test]
fn receivers_that_vanish_do_not_use_up_the_room_for_awaited_messages() {
    for stores_messages in [false, true] {
        let mut network = cramped_with(2, stores_messages);
        network.send_on(0, 1, 900_000).unwrap();
        let abandoned = [(2, false), (3, true)].map(|(on, claims)| network.abandon_on(on, claims));
        network.run(MINUTE);
        assert_eq!(abandoned.map(|id| network.result(0, id)), [None, None], "nobody needs room");

        network.assert_reaches_receiver(4, 800_000);
        let expected = [false, true].map(|was_seen| failed(Failure::ReceiverLeft, was_seen));
        assert_eq!(abandoned.map(|id| network.outcome(0, id)), expected);
        assert_eq!(network.engine(1).status().inbox_messages, 1);
    }
}

#[test]
fn a_goodbye_does_not_confirm_a_message_whose_eviction_was_not_heard() {
    let mut network = cramped(2);
    network.send_on(0, 1, 900_000).unwrap();
    let [evicted, _] = [2, 3].map(|channel| network.abandon_on(channel, false));
    network.send_on(0, 4, 800_000).unwrap();
    network.set_awaited(4, true);
    network.run(100 * MILLI);
    let is_end = |datagram: &simulation::Datagram| datagram.bytes[1] == 6;
    network.filter = Box::new(is_end);
    assert!(network.run_until(SECOND, |it| it.engine(1).status().counters.messages_discarded > 0));
    network.call(1, Engine::stop);
    assert_eq!(network.outcome(0, evicted), failed(Failure::Left, true));
}

#[test]
fn an_abandoned_message_is_confirmed_once_it_fits_and_is_dropped_if_its_sender_gives_up() {
    for stores_messages in [false, true] {
        let mut network = cramped_with(2, stores_messages);
        network.send_on(0, 1, 900_000).unwrap();
        let [kept, cancelled] = [2, 3].map(|channel| network.abandon_on(channel, true));
        network.call(0, |engine, now| engine.cancel(now, cancelled));
        assert_eq!(network.outcome(0, cancelled), failed(Failure::Cancelled, true));

        network.call(1, |engine, now| engine.receive(|| now, 1, None)).unwrap();
        network.run(2 * SECOND);
        if stores_messages {
            assert_eq!(network.result(0, kept), None);
            let write = network.next_write();
            assert!(matches!(write, Some(Write::Store(messages)) if messages[0].channel == 2));
            network.finish_write(Ok(()));
        }
        network.outcome(0, kept).unwrap();
        assert_eq!(network.engine(1).status().inbox_messages, 1);
    }
}

#[test]
fn stuck_channels_beyond_the_window_fail_soon_and_do_not_starve_a_waiting_receiver() {
    for length in [1000, 100_000] {
        let mut network = cramped(2);
        let ids: Vec<_> = (1..1500).map(|on| network.send_on(0, on, length).unwrap()).collect();
        network.assert_reaches_receiver(5000, length);
        let results = ids.iter().map(|&id| network.result(0, id));
        let (waiting, ended): (Vec<_>, Vec<_>) = results.partition(Option::is_none);
        assert_eq!(waiting.len(), intake::MAX_OPEN - 1, "no more fail than must");
        for result in ended.into_iter().flatten().filter(Result::is_err) {
            assert_eq!(result, failed(Failure::TooManyWaiting, false));
        }
    }
}

#[test]
fn channels_that_wait_for_a_full_disk_do_not_starve_a_waiting_receiver() {
    let mut network = storing();
    network.add(0, 1);
    let ids: Vec<_> = (1..=1024).map(|on| network.send_on(0, on, 10).unwrap()).collect();
    network.run(SECOND);
    while network.next_write().is_some() {
        network.finish_write(Err(StoreFault::DiskFull));
    }
    network.assert_reaches_receiver(5000, 10);
    assert_eq!(network.result(0, ids[0]), Some(failed(Failure::TooManyWaiting, true)));
}

#[test]
fn a_purge_frees_one_channel_and_spares_the_message_that_is_being_read() {
    let mut network = cramped(2);
    let other = network.send_on(0, 2, 10).unwrap();
    let ids = [(); 3].map(|()| network.send_on(0, 1, 200_000).unwrap());
    network.run(SECOND);
    assert!(network.result(0, other).is_some() && network.result(0, ids[2]).is_none());
    network.call(1, |engine, _| engine.claim(1, None)).unwrap();
    let purged = network.call(1, |engine, now| engine.purge(now, 1, 100));
    assert_eq!(purged, Purged { messages: 1, bytes: 200_000, may_return: false });
    network.outcome(0, ids[2]).unwrap();
    assert_eq!([1, 2].map(|number| network.channel(number).messages), [2, 1]);
}

#[test]
fn each_channel_keeps_its_order_while_others_fill_and_drain() {
    for seed in 0..20 {
        let mut network = cramped(2);
        network.rng.seed(seed);
        network.link.loss = 0.05;
        let (mut sent, mut received) = ([0; 6], [0; 6]);
        let mut drain = |network: &mut Network, channel: usize| {
            while let Some(message) =
                network.call(1, |it, now| it.receive(|| now, channel as u32, None))
            {
                assert_eq!(message.tag, received[channel], "seed {seed}");
                received[channel] += 1;
            }
        };
        for _ in 0..1500 {
            let (channel, most) =
                (network.rng.usize(..6), [10, 3000, 70_000][network.rng.usize(..3)]);
            let header = MessageHeader::new(channel as u32, sent[channel]);
            let parts = vec![vec![0; network.rng.usize(..most)].into()];
            network.call(0, |it, now| it.send(now, &name(1), header, parts, 60 * MINUTE)).unwrap();
            sent[channel] += 1;
            if network.rng.u8(..20) == 0 {
                network.run(5 * MILLI);
                drain(&mut network, channel / 2);
            }
        }
        for _ in 0..2000 {
            network.run(50 * MILLI);
            (0..6).for_each(|channel| drain(&mut network, channel));
        }
        assert_eq!(received, sent, "seed {seed}");
        network.assert_comes_to_rest();
    }
}
