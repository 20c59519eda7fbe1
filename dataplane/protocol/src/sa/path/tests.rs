use super::*;

/// A record in which every field has a value of its own.
#[rustfmt::skip]
const RECORD: [u8; 64] = [
    0x01, 0x02, 0x03, 0x04, 0x05, 0x06, 0x07, 0x08,             // service id
    0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x10, 0, 0x0d, // DGID
    0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x10, 0, 0x0b, // SGID
    0x01, 0x0d, 0x02, 0x0c,                                     // DLID, SLID
    0x0a, 0xbc, 0xde, 0x40,                                     // flow label, hop limit
    0x68, 0x80, 0x81, 0x23,                                     // traffic class, reversible, P_Key
    0x45, 0x67,                                                 // QoS class, SL
    0x85, 0x91, 0x92, 0x09,                                     // MTU, rate, lifetime, preference
    0, 0, 0, 0, 0, 0,
];

fn gid(text: &str) -> Gid {
    text.parse().unwrap()
}

#[test]
fn a_record_is_read_and_written_byte_for_byte() {
    let record = PathRecord {
        source_gid: gid("fe80::10:b"),
        destination_gid: gid("fe80::10:d"),
        source_lid: Lid(0x020c),
        destination_lid: Lid(0x010d),
        pkey: PKey(0x8123),
        service_level: 7,
        mtu_code: 5,
        rate_code: 17,
        packet_lifetime: 18,
        reversible: true,
        traffic_class: 0x68,
        flow_label: 0xabcde,
        hop_limit: 0x40,
        qos_class: 0x456,
        service_id: 0x0102_0304_0506_0708,
        preference: 9,
    };
    assert_eq!(PathRecord::from_bytes(&RECORD), Some(record));
    assert_eq!(record.to_bytes(), RECORD);
}

#[test]
fn a_query_is_laid_out_byte_for_byte() {
    let mut common = [0; 256];
    common[..4].copy_from_slice(&[1, 0x03, 2, 0x01]);
    common[15..18].copy_from_slice(&[7, 0x00, 0x35]);
    common[80..96].copy_from_slice(&RECORD[24..40]);
    common[105] = 0x81;

    let mut by_lid = common;
    by_lid[54..56].copy_from_slice(&[0x18, 0x18]);
    by_lid[96..98].copy_from_slice(&[0x01, 0x0d]);
    let query = PathQuery::new(Destination::Lid(Lid(0x010d)));
    assert_eq!(Request::path(gid("fe80::10:b"), &query).encode(7), by_lid);

    let mut by_gid = common;
    by_gid[54..56].copy_from_slice(&[0x38, 0x0c]);
    by_gid[64..80].copy_from_slice(&RECORD[8..24]);
    by_gid[106..108].copy_from_slice(&[0x81, 0x23]);
    let destination = Destination::Gid(gid("fe80::10:d"));
    let query = PathQuery { pkey: Some(PKey(0x8123)), ..PathQuery::new(destination) };
    assert_eq!(Request::path(gid("fe80::10:b"), &query).encode(7), by_gid);

    let mut in_full = by_gid;
    in_full[54..56].copy_from_slice(&[0x7c, 0x2f]);
    in_full[56..64].copy_from_slice(&RECORD[..8]);
    in_full[98..100].copy_from_slice(&[0x02, 0x0c]);
    in_full[104] = 0x68;
    in_full[108..110].copy_from_slice(&[0x45, 0x60]);
    let query = PathQuery {
        source_lid: Some(Lid(0x020c)),
        qos_class: 0x456,
        traffic_class: 0x68,
        service_id: 0x0102_0304_0506_0708,
        ..query
    };
    assert_eq!(Request::path(gid("fe80::10:b"), &query).encode(7), in_full);
}

#[test]
fn codes_become_bytes_and_megabits() {
    let mtu = |mtu_code| PathRecord { mtu_code, ..Default::default() }.mtu();
    assert_eq!([0, 1, 5, 6, 63].map(mtu), [None, Some(256), Some(4096), None, None]);

    let rate = |rate_code| PathRecord { rate_code, ..Default::default() }.rate_mbps();
    assert_eq!([0, 1, 25].map(rate), [None; 3]);
    assert_eq!(
        [2, 3, 5, 12, 16, 21, 24].map(rate),
        [2500, 10_000, 5000, 56_000, 100_000, 400_000, 1_200_000].map(Some)
    );
}

#[test]
fn each_status_has_its_error() {
    let read =
        |status, data: &[u8]| Outcome::Answered(Reply { status, data: data.to_vec() }).into_path();
    assert!(read(0, &RECORD).is_ok());
    assert_eq!(read(0, &RECORD[..63]), Err(PathError::Truncated));
    assert_eq!(read(0x0300, &[]), Err(PathError::NoPath));
    assert_eq!(read(0x0500, &[]), Err(PathError::NoPath));
    assert_eq!(read(0x0301, &RECORD), Err(PathError::Busy));
    assert_eq!(
        read(0x0700, &RECORD).unwrap_err().to_string(),
        "the SA refused the query with status 0x0700: its policy denies the request"
    );
}
