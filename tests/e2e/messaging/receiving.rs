//! What a receiver gets, and what one that goes away leaves behind.

use super::*;

#[tokio::test]
async fn a_receive_takes_the_oldest_message_of_its_channel_and_tag() {
    let (a, b) = pair().await;
    for (channel, tag) in [(1, 5), (2, 6), (1, u64::MAX), (1, 5)] {
        let first = SendMessageRequest { peer: "b".into(), channel, tag, ..Default::default() };
        a.api().send_message_with(first, Bytes::new()).await.unwrap();
    }
    let request = |channel, tag| ReceiveMessagesRequest { channel, tag, ..Default::default() };
    for (channel, tag) in [(0, None), (2, Some(5))] {
        let hasty = ReceiveMessagesRequest { timeout: millis(20), ..request(channel, tag) };
        let late = b.api().receive_message_with(hasty).await.unwrap_err();
        assert_fails(&late, Code::DeadlineExceeded, "RECEIVE_TIMED_OUT");
    }
    for (channel, tag, sequence) in
        [(1, Some(u64::MAX), 2), (2, None, 1), (1, None, 0), (1, Some(5), 3)]
    {
        let message = b.api().receive_message_with(request(channel, tag)).await.unwrap();
        assert_eq!((&*message.origin, message.channel, message.sequence), ("a", channel, sequence));
    }
    let limited = ReceiveMessagesRequest { limit: 2, ..Default::default() };
    assert_eq!(bad_field(&b.api().receive_message_with(limited).await.unwrap_err()), "limit");
}

#[tokio::test]
async fn a_subscriber_that_goes_away_misses_nothing() {
    let (a, b) = pair().await;
    drop(b.api().receiver(subscription()).await.unwrap());
    let mut first = b.api().receiver(subscription()).await.unwrap();
    for tag in 0..3 {
        a.api().send_message("b", tag, noise(3 << 20)).await.unwrap();
    }
    let taken = first.take().await.unwrap().tag;
    first.read().await.unwrap().unwrap();
    drop(first);
    eventually("the lease to end", async || (inbox(&b).await.message_count == 2).then_some(()))
        .await;

    let slow = ReceiveMessagesRequest { acknowledge_timeout: millis(20), ..subscription() };
    let mut slow = b.api().receiver(slow).await.unwrap();
    slow.read().await.unwrap().unwrap();
    assert_fails(&slow.read().await.unwrap_err(), Code::Aborted, "NOT_ACKNOWLEDGED");

    let mut last =
        b.api().receiver(ReceiveMessagesRequest { limit: 2, ..subscription() }).await.unwrap();
    for tag in (0..3).filter(|&tag| tag != taken) {
        let message = last.take().await.unwrap();
        assert!(message.tag == tag && message.data == noise(3 << 20), "{tag}");
    }
    assert_eq!((last.read().await.unwrap(), inbox(&b).await.used_bytes), (None, 0));
}

#[tokio::test]
async fn a_subscriber_can_acknowledge_everything_in_advance() {
    let (a, b) = pair().await;
    let request = ReceiveMessagesRequest { acknowledge: true, limit: 3, ..subscription() };
    let call = b.api().messaging().receive_messages(tokio_stream::once(request)).await;
    let mut messages = call.unwrap().into_inner();
    for tag in 0..4 {
        a.api().send_message("b", tag, "x").await.unwrap();
        let next = in_time("a message", messages.message()).await.unwrap();
        assert_eq!(next.map(|message| message.tag), (tag < 3).then_some(tag));
    }
    assert_eq!(inbox(&b).await.message_count, 1);
}
