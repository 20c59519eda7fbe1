//! A node that stores messages confirms one only once it is consumed or on the disk.

use super::*;

pub(super) fn storing() -> Network {
    let mut network = stopped(2, 0);
    network.hosts[1].config.stores_messages = true;
    network.started()
}

impl Network {
    pub(super) fn next_write(&mut self) -> Option<Write> {
        self.call(1, |engine, now| engine.poll_write(now))
    }

    /// The tags of the messages that host 1 begins to store.
    fn begin_store(&mut self) -> Vec<u64> {
        let Some(Write::Store(messages)) = self.next_write() else { panic!("nothing is stored") };
        messages.iter().map(|message| message.tag).collect()
    }

    pub(super) fn finish_write(&mut self, result: Result<(), StoreFault>) {
        self.call(1, |engine, now| engine.finish_write(now, result));
    }

    fn claim(&mut self, tag: u64) -> Message {
        self.call(1, |engine, _| engine.claim(0, Some(tag))).unwrap()
    }
}

#[test]
fn messages_are_stored_in_groups_and_confirmed_only_then() {
    let mut network = storing();
    let first = network.send(0, 1, 1, 10);
    network.run(SECOND);
    assert_eq!(network.begin_store(), [1]);
    let later = [(2, 100_000), (3, 10)].map(|(tag, length)| network.send(0, 1, tag, length));
    network.run(20 * SECOND);
    assert_eq!((network.result(0, first), network.next_write()), (None, None));

    network.finish_write(Ok(()));
    network.outcome(0, first).unwrap();
    assert_eq!(later.map(|id| network.result(0, id)), [None, None]);
    assert_eq!(network.begin_store(), [2, 3]);
    network.finish_write(Ok(()));
    later.into_iter().for_each(|id| _ = network.outcome(0, id).unwrap());

    assert_eq!(network.take_tags(1), [1, 2, 3]);
    assert!(!network.engine(1).storage().has_removed(3));
    assert_eq!(network.next_write(), Some(Write::Remove(vec![0, 1, 2])));
    network.finish_write(Ok(()));
    let storage = network.engine(1).storage();
    assert!(storage.has_removed(3) && !storage.has_unwritten());
    network.assert_comes_to_rest();
}

#[test]
fn a_receiver_that_keeps_up_keeps_the_disk_out_of_the_way_and_a_slow_one_does_not() {
    let mut network = storing();
    let quick = network.send(0, 1, 1, 10);
    network.run(MILLI);
    let claimed = network.claim(1);
    assert_eq!((network.next_write(), network.result(0, quick)), (None, None));
    network.call(1, |engine, now| engine.consume(now, claimed.id.position));
    network.outcome(0, quick).unwrap();

    let slow = network.send(0, 1, 2, 10);
    network.run(MILLI);
    assert_eq!(network.next_write(), None, "the receiver may be about to ask again");
    let _claimed = network.claim(2);
    network.run(10 * MILLI);
    assert_eq!(network.next_write(), None);
    network.run(60 * MILLI);
    assert_eq!(network.begin_store(), [2]);
    network.finish_write(Ok(()));
    network.outcome(0, slow).unwrap();
}

#[test]
fn on_a_full_disk_a_sender_waits_and_is_then_told_so_while_a_receiver_still_gets_its_messages() {
    let mut network = storing();
    let hasty = network.send_within(0, 1, 1, 10, 5 * SECOND);
    let [taken, patient] = [2, 3].map(|tag| network.send(0, 1, tag, 10));
    network.run(MILLI);
    network.begin_store();
    network.finish_write(Err(StoreFault::DiskFull));
    let claimed = network.claim(2);
    network.call(1, |engine, now| engine.consume(now, claimed.id.position));
    network.outcome(0, taken).unwrap();

    let full = Failure::TimedOut(Stall::CannotStore(StoreFault::DiskFull));
    assert_eq!(network.outcome(0, hasty), failed(full, true));
    network.run(MILLI);
    assert_eq!(network.begin_store(), [3]);
    network.finish_write(Ok(()));
    network.outcome(0, patient).unwrap();

    let unwritten = network.send_within(0, 1, 4, 10, SECOND);
    assert_eq!(network.outcome(0, unwritten), failed(Failure::TimedOut(Stall::NotStored), true));
}

#[test]
fn a_cancel_says_never_only_of_a_message_that_no_receiver_has_seen_and_no_disk_has() {
    let mut network = storing();
    let cancelled = |network: &mut Network, tag, meanwhile: fn(&mut Network)| {
        let id = network.send(0, 1, tag, 10);
        network.run(SECOND);
        meanwhile(network);
        network.call(0, |engine, now| engine.cancel(now, id));
        network.run(SECOND);
        id
    };
    let untouched = cancelled(&mut network, 1, |_| {});
    assert_eq!(network.result(0, untouched), Some(failed(Failure::Cancelled, false)));

    let unwritable = cancelled(&mut network, 2, |network| _ = network.begin_store());
    assert_eq!(network.result(0, unwritable), None);
    network.finish_write(Err(StoreFault::Other));
    assert_eq!(network.outcome(0, unwritable), failed(Failure::Cancelled, false));

    let seen = cancelled(&mut network, 3, |network| {
        let claimed = network.claim(3);
        network.call(1, |engine, _| engine.put_back(&claimed));
    });
    assert_eq!(network.take_tags(1), [3]);
    network.outcome(0, seen).unwrap();
}

#[test]
fn a_goodbye_confirms_no_message_that_is_not_on_the_disk() {
    let mut network = storing();
    let stored = network.send(0, 1, 1, 10);
    network.run(MILLI);
    network.begin_store();
    let in_memory = network.send(0, 1, 2, 10);
    network.run(MILLI);
    network.filter = Box::new(|datagram| datagram.from == 0);
    network.finish_write(Ok(()));
    network.call(1, Engine::close_inbox);
    let too_late = network.send(0, 1, 3, 10);
    network.run(MILLI / 10);
    network.filter = Box::new(|datagram| datagram.bytes[1] == 6);
    network.call(1, Engine::stop);
    network.outcome(0, stored).unwrap();
    assert_eq!(network.outcome(0, in_memory), failed(Failure::Left, true));

    network.filter = Box::new(|_| true);
    network.start(1);
    network.run(5 * SECOND);
    assert_eq!(network.take_tags(1), [3]);
    network.outcome(0, too_late).unwrap();
}

#[test]
fn identities_and_sequences_go_on_when_the_sender_restarts_or_is_forgotten() {
    let mut network = running(2, 0);
    let mut seen = Vec::new();
    for round in 0..3 {
        let id = network.send(0, 1, 0, 10);
        network.outcome(0, id).unwrap();
        let message = network.take(1).unwrap();
        assert!(message.sequence == round && !seen.contains(&message.id), "{message:?}");
        seen.push(message.id);
        network.hosts[0].events.clear();
        network.start(0);
        if round == 1 {
            network.call(1, |engine, now| engine.remove_peer(now, &name(0))).unwrap();
        }
    }
}

#[test]
fn a_large_message_that_does_not_fit_on_the_disk_fails_alone_and_for_that_reason() {
    let mut network = storing();
    let large = network.send_within(0, 1, 1, 2 << 20, 5 * SECOND);
    let small = network.send(0, 1, 2, 10);
    network.run(SECOND);
    assert_eq!(network.begin_store(), [1]);
    network.finish_write(Err(StoreFault::DiskFull));
    assert_eq!(network.begin_store(), [2]);
    network.finish_write(Ok(()));
    network.outcome(0, small).unwrap();
    let full = Failure::TimedOut(Stall::CannotStore(StoreFault::DiskFull));
    assert_eq!(network.outcome(0, large), failed(full, true));
}
