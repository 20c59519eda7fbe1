//! Host lists as Slurm and pdsh write them, such as `gpu[001-512],rack[1-2]n[1,3-4]`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    iter,
    ops::RangeInclusive,
};

/// Room for any GID or address, and for twice the longest host name that Linux allows.
///
/// Limit (Paths): Length of a destination, or of any name in a host list.
/// Past it: `INVALID_ARGUMENT`, or a usage error
pub const MAX_NAME_BYTES: usize = 128;

const BRIEF_BYTES: usize = 160;

/// Why a host list cannot be expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the list is empty")]
    Empty,
    #[error("brackets come in pairs, and do not nest")]
    Brackets,
    #[error("brackets hold decimal numbers and ranges of them, such as [1,3,10-19]")]
    Number,
    #[error("a range goes from the lower number to the higher")]
    Backwards,
    #[error("a name has at most {MAX_NAME_BYTES} bytes")]
    TooLong,
    #[error("it stands for too many names")]
    TooMany,
}

/// The names that `list` stands for, in order, if there are at least one and at most `limit`.
///
/// Each pattern is measured before it is expanded, so a refusal costs no more than `limit` names.
pub fn expand(list: &str, limit: usize) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for item in items(list) {
        let pattern = Pattern::parse(item, limit - names.len())?;
        expand_groups(&pattern.groups, pattern.suffix, &mut String::new(), &mut names);
    }
    if names.is_empty() { Err(Error::Empty) } else { Ok(names) }
}

/// The parts of `list` that commas or white space separate, outside brackets. None is empty.
pub fn items(mut list: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let start = list.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
        let item;
        (item, list) = start.split_at(item_length(start));
        (!item.is_empty()).then(|| item.trim_end())
    })
}

/// White space beside a colon separates nothing, since a GID may be written `0xPREFIX : 0xGUID`.
fn item_length(text: &str) -> usize {
    let (mut in_brackets, mut gap, mut last) = (false, None, ' ');
    for (at, letter) in text.char_indices() {
        match letter {
            _ if in_brackets => in_brackets = letter != ']',
            ',' => return at,
            _ if letter.is_whitespace() => {
                gap.get_or_insert(at);
                continue;
            }
            _ => match gap.take() {
                Some(gap) if letter != ':' && last != ':' => return gap,
                _ => in_brackets = letter == '[',
            },
        }
        last = letter;
    }
    text.len()
}

/// A short list that stands for `names`, in order: the last number of each becomes a range.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut groups = BTreeMap::<(&str, &str), BTreeSet<(usize, &str)>>::new();
    for name in names {
        // Nodes mostly differ before their port.
        let has_number = |host: &str| host.contains(|c: char| c.is_ascii_digit());
        let host = name.rsplit_once(':').map(|(host, _)| host).filter(|host| has_number(host));
        let head = host.unwrap_or(name).trim_end_matches(|c: char| !c.is_ascii_digit());
        let prefix = head.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &head[prefix.len()..];
        match digits.parse::<u32>() {
            Ok(_) => groups
                .entry((prefix, &name[head.len()..]))
                .or_default()
                .insert((digits.len(), digits)),
            Err(_) => groups.entry((name, "")).or_default().insert((0, "")),
        };
    }
    let pattern = |((prefix, suffix), numbers): ((&str, &str), BTreeSet<(usize, &str)>)| {
        let mut numbers: Vec<_> = numbers.into_iter().map(|(_, digits)| digits).collect();
        let bare = numbers.extract_if(.., |digits| digits.is_empty()).map(|_| prefix.to_owned());
        let mut patterns: Vec<_> = bare.collect();
        match numbers[..] {
            [] => {}
            [only] => patterns.push(format!("{prefix}{only}{suffix}")),
            _ => patterns.push(format!("{prefix}[{}]{suffix}", ranges(&numbers))),
        }
        patterns
    };
    groups.into_iter().flat_map(pattern).collect::<Vec<_>>().join(",")
}

/// [`fold`], for a sentence: if that is long, as many of the first names as fit and a count of the rest.
pub fn fold_briefly<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = Vec::from_iter(names);
    names.sort_unstable_by_key(|name| (name.len(), *name));
    names.dedup();
    let mut shown = names.len();
    loop {
        match (fold(names[..shown].iter().copied()), names.len() - shown) {
            (list, _) if list.len() > BRIEF_BYTES && shown > 1 => shown /= 2,
            (list, 0) => return list,
            (list, rest) => return format!("{list} and {rest} more"),
        }
    }
}

fn ranges(numbers: &[&str]) -> String {
    let follows = |before: &&str, after: &&str| {
        let width = before.len();
        before.parse::<u64>().is_ok_and(|number| format!("{:0width$}", number + 1) == *after)
    };
    let range = |run: &[&str]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.concat(),
    };
    numbers.chunk_by(follows).map(range).collect::<Vec<_>>().join(",")
}

/// One item of a list, such as `rack[1-2]n[1,3-4]-ib`.
struct Pattern<'a> {
    groups: Vec<Group<'a>>,
    suffix: &'a str,
}

/// A pair of brackets, with the text before it.
struct Group<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
}

struct Range {
    numbers: RangeInclusive<u32>,
    /// The length of the first number as it was written. Zeros pad the others to it.
    width: usize,
}

impl<'a> Pattern<'a> {
    fn parse(mut text: &'a str, limit: usize) -> Result<Self, Error> {
        let (mut groups, mut count, mut bytes) = (Vec::new(), 1_usize, 0);
        loop {
            let (literal, rest) = text.split_at(text.find(['[', ']']).unwrap_or(text.len()));
            bytes += literal.len();
            if bytes > MAX_NAME_BYTES {
                return Err(Error::TooLong);
            } else if count > limit {
                return Err(Error::TooMany);
            }
            let Some(rest) = rest.strip_prefix('[') else {
                let whole = rest.is_empty().then_some(Self { groups, suffix: literal });
                return whole.ok_or(Error::Brackets);
            };
            let pair = rest.split_once(']').filter(|(inside, _)| !inside.contains('['));
            let (inside, rest) = pair.ok_or(Error::Brackets)?;
            // One range beyond the limit is enough to be refused.
            let ranges = inside.split(',').take(limit.saturating_add(1)).map(Range::parse);
            let ranges = ranges.collect::<Result<Vec<_>, _>>()?;
            count =
                count.saturating_mul(ranges.iter().map(Range::len).fold(0, usize::saturating_add));
            bytes += ranges.iter().map(Range::longest).max().unwrap_or(0);
            groups.push(Group { prefix: literal, ranges });
            text = rest;
        }
    }
}

impl Range {
    fn parse(text: &str) -> Result<Self, Error> {
        let number = |digits: &str| {
            digits.parse().ok().filter(|_| !digits.starts_with('+')).ok_or(Error::Number)
        };
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.trim(), last.trim());
        let numbers = number(first)?..=number(last)?;
        if numbers.is_empty() {
            return Err(Error::Backwards);
        }
        Ok(Self { numbers, width: first.len() })
    }

    fn len(&self) -> usize {
        ((self.numbers.end() - self.numbers.start()) as usize).saturating_add(1)
    }

    fn longest(&self) -> usize {
        self.width.max(self.numbers.end().checked_ilog10().unwrap_or(0) as usize + 1)
    }
}

/// Adds every name that begins with `start`. Each group adds a byte, which bounds the recursion.
fn expand_groups(groups: &[Group<'_>], suffix: &str, start: &mut String, names: &mut Vec<String>) {
    let Some((Group { prefix, ranges }, later)) = groups.split_first() else {
        return names.push([start.as_str(), suffix].concat());
    };
    let length = start.len();
    for Range { numbers, width } in ranges {
        for number in numbers.clone() {
            // Writing to a string cannot fail.
            let _ = write!(start, "{prefix}{number:0width$}");
            expand_groups(later, suffix, start, names);
            start.truncate(length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_in_order_and_keep_their_zeros() {
        for (list, names) in [
            ("gpu7", "gpu7"),
            ("fe80::1,0x10", "fe80::1 0x10"),
            ("gpu[008-010]", "gpu008 gpu009 gpu010"),
            ("[9-11]", "9 10 11"),
            ("n[99-100,07,0]-ib,é", "n99-ib n100-ib n07-ib n0-ib é"),
            ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
            ("[4294967295]", "4294967295"),
            (" a , b[ 08 - 09, 1]\r\n", "a b08 b09 b1"),
            ("a b[1, 2]\nc,,d,", "a b1 b2 c d"),
        ] {
            assert_eq!(expand(list, 5).unwrap().join(" "), names);
        }
        assert_eq!(expand("a b\tc 0x1 : 0x2", 5).unwrap(), ["a", "b", "c", "0x1 : 0x2"]);
    }

    #[test]
    fn names_fold_into_a_list_that_expands_to_them() {
        for list in [
            "gpu[001-128,130]",
            "a,a[1,9-11],b7",
            "10.0.0.[1-3]:7460",
            "localhost:[7001-7002]",
            "n99999999999,r1n[1-2]-ib,r2n1-ib",
        ] {
            let names = expand(list, 200).unwrap();
            assert_eq!(fold(names.iter().rev().map(String::as_str)), list);
        }
    }

    #[test]
    fn a_brief_list_counts_the_names_that_do_not_fit() {
        let names = expand("n[1-1000]", 1000).unwrap();
        assert_eq!(fold_briefly(names.iter().map(String::as_str)), "n[1-1000]");
        let odd = fold_briefly(names.iter().step_by(2).map(String::as_str));
        assert!(odd.starts_with("n[1,3,") && odd.ends_with(",61] and 469 more"), "{odd}");
    }

    #[test]
    fn each_mistake_has_its_error() {
        for (lists, error) in [
            (&["", " ", ",", " ,\n"][..], Error::Empty),
            (&["a[1", "a1]", "a[[1]]", "a[1]]"], Error::Brackets),
            (
                &["[]", "[a]", "[1,]", "[1-]", "[-1]", "[+1]", "[1-2-3]", "[4294967296]"],
                Error::Number,
            ),
            (&["[2-1]"], Error::Backwards),
        ] {
            for list in lists {
                assert_eq!(expand(list, 10), Err(error), "{list}");
            }
        }
    }

    #[test]
    fn a_list_is_measured_before_it_is_expanded() {
        let (vast, repeats) = ("[0-4294967295]".repeat(9), format!("[{}1]", "1,".repeat(1000)));
        for list in ["[1-7]", "[1-3][1-2],a", "a,b,c,d,e,f,g", &vast, &repeats] {
            assert_eq!(expand(list, 6), Err(Error::TooMany), "{list}");
        }
        assert_eq!(expand("a", 0), Err(Error::TooMany));

        let prefix = "a".repeat(MAX_NAME_BYTES - 1);
        assert!(expand(&format!("{prefix}[1-9]"), 10).is_ok());
        let (deep, wide) = ("[1]".repeat(100_000), format!("[{}]", "0".repeat(100_000)));
        for list in [format!("{prefix}[1-10]"), format!("{prefix}bc"), deep, wide] {
            assert_eq!(expand(&list, 10), Err(Error::TooLong));
        }
    }
}
