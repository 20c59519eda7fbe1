use super::*;

const MS: Duration = Duration::from_millis(1);
const OLD: Location =
    Location { state: PortState::Active, lid: Lid(9), lmc: 0, sm_lid: Lid(1), sm_sl: 0 };
const NEW: Location = Location { lid: Lid(0x0124), lmc: 2, sm_lid: Lid(0x0316), sm_sl: 5, ..OLD };

/// The port's reply, with the fields that share a byte with ours all ones.
fn reply(probe: &[u8; MAD_SIZE], location: Location) -> [u8; MAD_SIZE] {
    let mut smp = *probe;
    (smp[3], smp[4]) = (0x81, 0x80);
    smp[8..12].fill(0xa5);
    smp[80..82].copy_from_slice(&location.lid.0.to_be_bytes());
    smp[82..84].copy_from_slice(&location.sm_lid.0.to_be_bytes());
    smp[96] = 0xf0 | [1, 2, 4][location.state as usize];
    (smp[98], smp[100]) = (0xf8 | location.lmc, 0xf0 | location.sm_sl);
    smp
}

/// A locator that has found its port at `OLD`, and has no check pending.
fn settled(can_probe: bool) -> (Locator, Instant) {
    let (mut locator, start) = (Locator::default(), Instant::now());
    locator.set_probing(start, can_probe);
    locator.handle_scan(start, OLD);
    if let Some(probe) = locator.poll_probe(start + PROBE_TIMEOUT) {
        locator.handle_reply(&reply(&probe, OLD));
    }
    assert_eq!((locator.location(), locator.poll_scan()), (OLD, false));
    (locator, start + PROBE_TIMEOUT * 2)
}

#[test]
fn a_probe_is_laid_out_byte_for_byte() {
    let smp = port_info::request(0x1122_3344);
    assert_eq!(smp[..16], [1, 0x81, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0x11, 0x22, 0x33, 0x44]);
    assert_eq!((&smp[16..18], &smp[18..32]), (&[0, 0x15][..], &[0; 14][..]));
    assert_eq!((&smp[32..36], &smp[36..]), (&[0xff; 4][..], &[0; 220][..]));
}

#[test]
fn only_a_whole_successful_reply_to_the_last_probe_is_believed() {
    let (mut locator, now) = settled(true);
    locator.handle_sa_timeout();
    let good = reply(&locator.poll_probe(now).unwrap(), NEW);
    for byte in [1, 3, 5, 15, 17] {
        let mut bad = good;
        bad[byte] ^= 4;
        locator.handle_reply(&bad);
    }
    (0..=100).for_each(|length| locator.handle_reply(&good[..length]));
    assert_eq!(locator.location(), OLD);
    locator.handle_reply(&good);
    assert_eq!(locator.location(), NEW);
}

#[test]
fn an_idle_port_notices_a_move_and_a_frozen_sysfs_does_not_undo_it() {
    let (mut locator, now) = settled(true);
    assert_eq!(locator.poll_probe(now), None);
    let now = locator.poll_timeout().unwrap();
    let probe = locator.poll_probe(now).unwrap();
    locator.handle_reply(&reply(&probe, NEW));
    assert!(locator.poll_scan());
    locator.handle_scan(now + MS, OLD);
    assert_eq!(locator.location(), NEW);
}

#[test]
fn of_two_readings_the_one_that_began_later_wins() {
    let between = Location { sm_lid: Lid(7), ..OLD };
    let (mut locator, now) = settled(true);
    locator.handle_sa_timeout();
    let probe = locator.poll_probe(now).unwrap();
    locator.handle_reply(&reply(&probe, NEW));
    locator.handle_scan(now - MS, between);
    assert_eq!(locator.location(), NEW);

    let probe = locator.poll_probe(now + IDLE_INTERVAL).unwrap();
    locator.handle_scan(now + IDLE_INTERVAL + MS, between);
    locator.handle_reply(&reply(&probe, NEW));
    assert_eq!(locator.location(), between);
}

#[test]
fn a_scan_stands_in_where_there_is_no_probe_or_no_reply() {
    for can_probe in [false, true] {
        let (mut locator, now) = settled(can_probe);
        locator.handle_sa_timeout();
        assert_eq!(locator.poll_probe(now).is_some(), can_probe);
        assert_eq!(locator.poll_scan(), !can_probe);
        locator.poll_probe(now + PROBE_TIMEOUT);
        assert_eq!(locator.poll_scan(), can_probe);
        locator.handle_scan(now + PROBE_TIMEOUT, NEW);
        assert_eq!(locator.location(), NEW);
    }
}

#[test]
fn a_port_that_ignores_probes_soon_gets_few() {
    let (mut locator, start) = settled(true);
    let mut probes = 0;
    while let Some(now) = locator.poll_timeout().filter(|&now| now < start + MS * 3_600_000) {
        locator.handle_sa_timeout();
        probes += u32::from(locator.poll_probe(now).is_some());
    }
    assert!((10..20).contains(&probes), "{probes}");
}

#[test]
fn sysfs_has_the_last_word_once_probes_have_stopped_working() {
    let (mut locator, mut now) = settled(true);
    locator.handle_sa_timeout();
    let probe = locator.poll_probe(now).unwrap();
    locator.handle_reply(&reply(&probe, NEW));
    while locator.failures <= FAILURES_BEFORE_BACKOFF {
        locator.handle_scan(now, OLD);
        assert_eq!(locator.location(), NEW);
        now = locator.poll_timeout().unwrap();
        locator.poll_probe(now);
    }
    locator.handle_scan(now, OLD);
    assert_eq!(locator.location(), OLD);
}

#[test]
fn lost_probes_do_not_bring_back_what_a_frozen_sysfs_says() {
    let (mut locator, mut now) = settled(true);
    for _ in 0..2 {
        now = locator.poll_timeout().unwrap();
        let probe = locator.poll_probe(now).unwrap();
        locator.handle_reply(&reply(&probe, NEW));
        locator.handle_scan(now + MS, OLD);
    }
    while locator.probes_work() {
        now = locator.poll_timeout().unwrap();
        locator.poll_probe(now);
    }
    locator.handle_scan(now, OLD);
    assert_eq!(locator.location(), NEW);
    let changed = Location { sm_lid: Lid(7), ..OLD };
    locator.handle_scan(now, changed);
    assert_eq!(locator.location(), changed);
}

/// The port changes at random, and each change is reported some time later. Probes and scans read
/// the port when they begin and finish later, so all of these arrive in any order.
#[test]
fn however_changes_events_and_readings_interleave_it_ends_at_the_truth() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (can_probe, frozen) = [(true, true), (true, false), (false, false)][rng.usize(..3)];
        let (mut locator, mut now) = settled(can_probe);
        let (mut truth, mut events, mut scan_wanted) = (OLD, 0, false);
        let (mut probe, mut scan) = (None, None);
        for step in 0.. {
            now += MS * rng.u32(1..40);
            match rng.u8(..5) {
                0 if step < 40 => {
                    let down = Location::default();
                    let initializing = Location { state: PortState::Initializing, ..OLD };
                    (truth, events) = ([OLD, NEW, down, initializing][rng.usize(..4)], events + 1);
                }
                1 if events > 0 => {
                    events -= 1;
                    locator.handle_event();
                }
                2 => probe.take().into_iter().for_each(|smp: [u8; _]| locator.handle_reply(&smp)),
                3 => scan.take().into_iter().for_each(|(at, saw)| locator.handle_scan(at, saw)),
                4 if scan.is_none() && mem::take(&mut scan_wanted) => {
                    scan = Some((now, if frozen { OLD } else { truth }));
                }
                _ => {}
            }
            probe = locator.poll_probe(now).map(|smp| reply(&smp, truth)).or(probe);
            scan_wanted |= locator.poll_scan();
            let probing = can_probe && (locator.check_requested || locator.probe.is_some());
            let reading = probing || locator.failures > 0 || scan_wanted || scan.is_some();
            if step >= 40 && events == 0 && !reading {
                break;
            }
        }
        assert_eq!(locator.location(), truth, "seed {seed}");
    }
}
