use std::{collections::HashMap, io::BufRead, ops::RangeInclusive};

use super::{FileError, hexadecimal, lines, without_0x};
use crate::sa::{Gid, Lid, PKey, PathRecord};

/// The file has no packet lifetime. This is OpenSM's default for a subnet: about a second.
const PACKET_LIFETIME: u8 = 18;

/// `ibacm_route.data` in the format `opensm_full_v1`: a section of paths for each port of a subnet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteFile {
    guids: HashMap<Lid, u64>,
    sections: HashMap<(u64, Lid), HashMap<Lid, Row>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Row {
    service_level: u8,
    mtu_code: u8,
    rate_code: u8,
}

impl RouteFile {
    /// Checks every line, and keeps the paths that start at `sources`.
    pub fn read(source: impl BufRead, sources: &[Gid]) -> Result<Self, FileError> {
        let (mut file, mut section) = (Self::default(), None);
        lines::for_each_lossy(source, |_, text| {
            if !text.starts_with(|c: char| c.is_ascii_digit()) {
                let (guid, lid) = header(text).ok_or_else(|| {
                    format!(
                        "expected `Channel Adapter 0xGUID, base LID N, ...` (or `Switch` or \
                         `Router`), or a row that starts with a LID, not {text:?}"
                    )
                })?;
                // A port that has no LID yet is listed with 0.
                if lid != Lid(0) && *file.guids.entry(lid).or_insert(guid) != guid {
                    return Err(format!("an earlier section gives LID {lid} to another port"));
                }
                section = Some((guid, lid));
                return Ok(());
            }
            let section = section.ok_or("a row comes before the first section's header")?;
            if let (lid, Some(row)) = row(text)?
                && section.1 != Lid(0)
                && sources.iter().any(|&gid| split_gid(gid).1 == section.0)
            {
                file.sections.entry(section).or_default().insert(lid, row);
            }
            Ok(())
        })?;
        Ok(file)
    }

    /// The paths from a port, by LID, if the file has a section with both its GUID and its LID.
    pub fn paths(&self, gid: Gid, lid: Lid, pkey: PKey) -> Option<Vec<PathRecord>> {
        let (prefix, guid) = split_gid(gid);
        let rows = self.sections.get(&(guid, lid))?.iter();
        let paths = rows.filter_map(|(&destination_lid, row)| {
            let guid = *self.guids.get(&destination_lid)?;
            Some(PathRecord {
                source_gid: gid,
                destination_gid: Gid((u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes()),
                source_lid: lid,
                destination_lid,
                pkey,
                service_level: row.service_level,
                mtu_code: row.mtu_code,
                rate_code: row.rate_code,
                packet_lifetime: if destination_lid == lid { 0 } else { PACKET_LIFETIME },
                reversible: true,
                ..PathRecord::default()
            })
        });
        let mut paths: Vec<_> = paths.collect();
        paths.sort_unstable_by_key(|path| path.destination_lid);
        Some(paths)
    }
}

/// The subnet prefix and the GUID.
fn split_gid(gid: Gid) -> (u64, u64) {
    let bits = u128::from_be_bytes(gid.0);
    ((bits >> 64) as u64, bits as u64)
}

fn header(text: &str) -> Option<(u64, Lid)> {
    let text = text.to_ascii_lowercase().replace(',', " ");
    let words: Vec<_> = text.split_whitespace().collect();
    let (["channel", "adapter", rest @ ..] | ["switch" | "router", rest @ ..]) = &words[..] else {
        return None;
    };
    let [guid, "base", "lid", lid, ..] = rest else { return None };
    let lid = number(lid, 0..=Lid::MAX_UNICAST.0)?;
    Some((hexadecimal(guid).filter(|&guid| guid != 0)?, Lid(lid)))
}

/// Parses a row. The `Row` is `None` for an unreachable destination.
fn row(text: &str) -> Result<(Lid, Option<Row>), String> {
    let mut fields = text.split(':').map(str::trim);
    let fields: [_; 5] = std::array::from_fn(|_| fields.next());
    let code = |word: &str, what, range: RangeInclusive<u16>| {
        number(word, range.clone()).ok_or_else(|| {
            format!("expected {what} from {} to {}, not {word:?}", range.start(), range.end())
        })
    };
    let lid = |word| code(word, "a LID", 1..=Lid::MAX_UNICAST.0).map(Lid);
    match fields {
        [Some(to), Some(word), None, ..] if word.eq_ignore_ascii_case("unreachable") => {
            Ok((lid(to)?, None))
        }
        [Some(to), Some(level), Some(mtu), Some(rate), None] => {
            let row = Row {
                service_level: code(level, "a service level", 0..=15)? as u8,
                mtu_code: code(mtu, "an MTU code", 1..=5)? as u8,
                rate_code: code(rate, "a rate code", 2..=63)? as u8,
            };
            Ok((lid(to)?, Some(row)))
        }
        _ => Err(format!("expected `LID : SL : MTU : RATE` or `LID : UNREACHABLE`, not {text:?}")),
    }
}

/// Decimal, or hexadecimal after `0x`.
fn number(word: &str, range: RangeInclusive<u16>) -> Option<u16> {
    let number = if without_0x(word).is_some() { hexadecimal(word)? } else { word.parse().ok()? };
    number.try_into().ok().filter(|number| range.contains(number))
}
