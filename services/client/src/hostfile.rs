//! Host files as Open MPI, MPICH, Slurm, LSF and genders have them. docs/mesh.md gives the forms.
//!
//! A line is hosts, and then what a launcher says about them. An ambiguous line is refused.
//!
//! - `gpu[1-4] login1` may be two host lists, or genders' hosts and an attribute. The second word
//!   is a host if it has a range or a port, is an address or a name with a domain, is named like
//!   the first (`n9 n10`), or continues its range (`n[1-4] n5`).
//! - `n1 slots=4,n2` may have another host, or more of the attribute.
//! - `a@b` with no attribute may be Open MPI's user and host, or LSF's host and cluster.
//! - `n1:8` is refused on a node whose own port is below 1024, since it may be a port there.

use std::{collections::HashSet, net::Ipv4Addr, path::Path};

use crate::{
    host::{Host, add_hosts, is_name},
    hostlist,
    text::excerpt,
    text_file,
};

/// In `HOST:N`, a number below this counts processes, as MPICH has it. Only root can bind such
/// ports.
const FIRST_PORT: u16 = 1024;
/// LSF names a host for each slot, and genders for each attribute.
///
/// Limit (Files): Hosts in a host file, counting repeats.
/// Past it: The file is refused.
const MAX_MENTIONS: usize = 4_000_000;

/// How to read host files.
#[derive(Clone, Copy)]
pub struct Reader {
    /// The port of a host that is given without one.
    pub usual_port: u16,
    pub max_hosts: usize,
}

impl Reader {
    /// Each host once, in order. An error starts with the path, and the line if there is one.
    pub fn read(self, path: &Path) -> Result<Vec<Host>, String> {
        let place = path.display();
        let text = text_file::read(path).map_err(|error| format!("{place}: {error}"))?;
        if text.trim().is_empty() {
            return Err(format!("{place}: the file is empty"));
        }
        let is_genders = path.file_name().is_some_and(|name| name == "genders");
        self.parse(&text, is_genders)
            .map_err(|(line, problem)| excerpt(&format!("{place}:{line}: {problem}")))
    }

    /// Like [`Reader::read`], for a file's text. An error comes with its line number.
    pub fn parse(self, text: &str, is_genders: bool) -> Result<Vec<Host>, (usize, String)> {
        let mut found = Found::default();
        // The first line that would mean something else in a genders file. It is an error, unless
        // another line shows that this is not such a file.
        let (mut ambiguity, mut may_be_genders) = (None, true);
        for (number, line) in (1..).zip(text.lines()) {
            let fields = fields(line);
            let at_line = |problem| (number, problem);
            let (lists, has_attributes) = match is_genders {
                true => (&fields[..fields.len().min(1)], false),
                false => host_lists(&fields).map_err(at_line)?,
            };
            let lists: Vec<_> = lists.iter().filter(|list| !is_counts(list)).collect();
            for item in lists.iter().flat_map(|list| hostlist::items(list)) {
                found.add(self, item, has_attributes).map_err(at_line)?;
            }
            if has_attributes
                && let Some(pair) = lists.windows(2).find(|it| may_be_attributes(it[0], it[1]))
            {
                return Err(at_line(hosts_or_attributes(pair[1])));
            }
            match lists[..] {
                [first, second] if fields.len() == 2 && may_be_attributes(first, second) => {
                    ambiguity.get_or_insert_with(|| at_line(hosts_or_attributes(second)));
                }
                [_, second] if !second.contains('[') => {}
                [_, _, ..] => may_be_genders = false,
                _ => {}
            }
        }
        if let Some(ambiguity) = ambiguity.filter(|_| may_be_genders) {
            return Err(ambiguity);
        }
        found.hosts.retain(|host| !found.excluded.contains(&host.name));
        Ok(found.hosts)
    }
}

/// Whether `text` is one `HOST:N` that, in a file, would give a count of processes.
pub fn may_be_count(text: &str) -> bool {
    text.split_once(':').is_some_and(|(name, number)| {
        is_name(name) && number.parse().is_ok_and(|number: u16| (1..FIRST_PORT).contains(&number))
    })
}

#[derive(Default)]
struct Found {
    hosts: Vec<Host>,
    seen: HashSet<Host>,
    excluded: HashSet<String>,
    mentions: usize,
    /// Whether the first `HOST:N` gave a port.
    has_ports: Option<bool>,
}

impl Found {
    fn add(&mut self, reader: Reader, item: &str, has_attributes: bool) -> Result<(), String> {
        let (is_excluded, item) = item.strip_prefix('^').map_or((false, item), |rest| (true, rest));
        let mut named = Vec::new();
        add_hosts(bare(item, has_attributes)?, &mut named, reader.max_hosts)?;
        self.mentions += named.len();
        if self.mentions > MAX_MENTIONS {
            return Err(format!("the file names hosts over {MAX_MENTIONS} times"));
        }
        for mut host in named {
            host.port = self.port(&host, reader.usual_port)?;
            if is_excluded {
                self.excluded.insert(host.name);
            } else if self.seen.insert(host.clone()) {
                self.hosts.push(host);
            }
        }
        match self.hosts.len().max(self.excluded.len()) > reader.max_hosts {
            true => Err(format!("there are over {} hosts", reader.max_hosts)),
            false => Ok(()),
        }
    }

    fn port(&mut self, host: &Host, usual: u16) -> Result<Option<u16>, String> {
        let Some(number) = host.port else { return Ok(None) };
        let is_port = number >= FIRST_PORT || number == usual || host.name.contains(':');
        let why = match *self.has_ports.get_or_insert(is_port) {
            first if first != is_port => "the file has numbers of both kinds",
            false if (1..FIRST_PORT).contains(&usual) => "this node's own port is that low",
            _ => return Ok(is_port.then_some(number)),
        };
        Err(format!(
            "\"{host}\" may give a port or, below {FIRST_PORT}, a count of processes, and {why}; \
             leave the counts out"
        ))
    }
}

/// The parts of a line that white space alone separates, without its comment.
fn fields(line: &str) -> Vec<String> {
    let words = line.split('#').next().unwrap_or_default().split_whitespace();
    let (mut fields, mut in_brackets) = (Vec::<String>::new(), false);
    for word in words.take_while(|word| !word.starts_with("//")) {
        let joins = [',', '='];
        match fields.last_mut() {
            Some(last) if in_brackets || last.ends_with(joins) || word.starts_with(joins) => {
                last.extend([" ", word]);
            }
            _ => fields.push(word.into()),
        }
        in_brackets = word.rfind(['[', ']']).map_or(in_brackets, |at| word[at..].starts_with('['));
    }
    fields
}

/// The fields before a line's attributes, such as `slots=8`, and whether it has any.
fn host_lists(fields: &[String]) -> Result<(&[String], bool), String> {
    let (lists, attributes) =
        fields.split_at(fields.iter().take_while(|field| !field.contains('=')).count());
    let is_attribute =
        |field: &&String| field.contains('=') && field.starts_with(char::is_alphabetic);
    if let Some(first) = fields.first().filter(|first| lists.is_empty() || is_counts(first)) {
        return Err(format!("expected a host at the start of the line, not {first:?}"));
    }
    if let Some(stray) = attributes.iter().find(|field| !is_attribute(field)) {
        return Err(format!("expected an attribute such as slots=8, not {stray:?}"));
    }
    if let Some(word) = attributes.iter().find_map(|field| word_after_value(field)) {
        return Err(format!(
            "{word:?} may be a host or part of the attribute before it; give each host its own \
             line, or name the file genders"
        ));
    }
    // LSF follows each host with its slots. Other words after a count are some other format's.
    let lacks_count = |at: &usize| {
        !is_counts(&lists[*at]) && lists.get(at + 1).is_none_or(|next| !is_counts(next))
    };
    match (0..lists.len()).find(lacks_count).filter(|_| lists.iter().any(|it| is_counts(it))) {
        Some(at) => Err(format!("{:?} has no count, unlike the line's other hosts", lists[at])),
        None => Ok((lists, !attributes.is_empty())),
    }
}

/// The `n2` of `slots=4,n2`. A value may go on with numbers, as in `binding=user:0,2-3`.
fn word_after_value(field: &str) -> Option<&str> {
    let is_numbers = |part: &str| part.chars().all(|c| c.is_ascii_digit() || "-+".contains(c));
    let mut parts = field.split_once('=')?.1.split(',').skip(1).map(str::trim);
    parts.find(|part| !part.contains('=') && !is_numbers(part))
}

/// A number of slots, or LSF's list of CPUs.
fn is_counts(field: &str) -> bool {
    field.starts_with(|c: char| c.is_ascii_digit())
        && field.bytes().all(|byte| byte.is_ascii_digit() || byte == b',')
}

/// Without Slurm's `*8`, LSF's `8*` and Open MPI's `user@`.
fn bare(item: &str, has_attributes: bool) -> Result<&str, String> {
    let item = match item.split_once('*') {
        Some((host, count)) if is_counts(count) => host,
        Some((count, host)) if is_counts(count) => host,
        _ => item,
    };
    match item.split_once('@') {
        None => Ok(item),
        Some((_user, host)) if has_attributes => Ok(host),
        Some(_) => Err(format!(
            "{item:?} may be Open MPI's USER@HOST or LSF's HOST@CLUSTER; give the host alone"
        )),
    }
}

/// Whether genders might have these two fields, and `second` is not plainly more hosts.
fn may_be_attributes(first: &str, second: &str) -> bool {
    let is_label = |label: &str| label.starts_with(char::is_alphabetic);
    let is_host = |item: &str| {
        item.contains(['[', ':', '*'])
            || item.parse::<Ipv4Addr>().is_ok()
            || item.matches('.').count() > 1 && item.split('.').all(is_label)
    };
    let last = hostlist::items(first).last().unwrap_or_default();
    let is_alike = |item: &str| match last.contains('[') {
        true => continues(last, item),
        false => is_named_alike(last, item),
    };
    !first.contains([':', '*'])
        && !hostlist::items(second).all(|item| is_host(item) || is_alike(item))
}

/// As in `n[1-4] n5`. Attributes are often named after their nodes, as in `a[001-004] a100`.
fn continues(range: &str, name: &str) -> bool {
    let number = || {
        let (prefix, rest) = range.rsplit_once('[')?;
        let (numbers, suffix) = rest.split_once(']')?;
        let last: u32 = numbers.rsplit([',', '-']).next()?.trim().parse().ok()?;
        name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse::<u32>().ok()?.checked_sub(last)
    };
    number() == Some(1)
}

/// As in `n9 n10`: only their numbers differ, and a lone number by one digit at most.
fn is_named_alike(one: &str, other: &str) -> bool {
    fn words(name: &str) -> impl Iterator<Item = &str> {
        name.split(|c: char| c.is_ascii_digit()).filter(|word| !word.is_empty())
    }
    let numbers = |name: &str| {
        name.split(|c: char| !c.is_ascii_digit()).filter(|number| !number.is_empty()).count()
    };
    words(one).eq(words(other))
        && numbers(one) == numbers(other)
        && (numbers(one) > 1 || one.len().abs_diff(other.len()) <= 1)
}

fn hosts_or_attributes(field: &str) -> String {
    format!(
        "{field:?} may be more hosts or the attributes of a genders file; put a comma between \
         hosts, or name the file genders"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const READER: Reader = Reader { usual_port: 7461, max_hosts: 4 };

    fn shown(hosts: &[Host]) -> String {
        hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_launchers_file_gives_the_nodes_that_it_would_use() {
        for text in [
            "n1 slots=8\nn2 slots = 8 max_slots=16 port=22 # spare\n// n3\n",
            "alice@n1 slots=2\nn3\nn2 cpu=2\n^n3",
            "n1:8\nn2:4 ifhn=n2-ib binding=user:0,1\nn1:8",
            "n[1-2]",
            "n1*4,n2*2,",
            "n1\nn1\nn1\nn1\nn1\nn2\nn2",
            "n1 8\nn2\t4",
            "n1 8 n2 4",
            "8*n1\n4*n2",
            "n1 0,1 0\nn2 2,3 1",
            "n1 n2",
            "n[1, 2] compute,rack=7",
        ] {
            assert_eq!(shown(&READER.parse(text, false).unwrap()), "n1 n2", "{text}");
        }
        let genders = "n[1-2] compute,all\nn1 n7\nn2";
        assert_eq!(shown(&READER.parse(genders, true).unwrap()), "n1 n2");
    }

    #[test]
    fn host_lists_keep_their_ports_and_may_share_a_line() {
        for (text, hosts) in [
            ("a[1-2], b:7000 # spare", "a1 a2 b:7000"),
            ("[fd00::1]:7000 fd00::2", "[fd00::1]:7000 fd00::2"),
            ("login gpu[1-2]\na b", "login gpu1 gpu2 a b"),
            ("a b c", "a b c"),
            ("n9 n10", "n9 n10"),
            ("n[08-09] n10", "n08 n09 n10"),
            ("n1:7000 login", "n1:7000 login"),
            ("n1 login.example.com", "n1 login.example.com"),
            ("n1 n2 slots=4", "n1 n2"),
            ("10.0.0.1 10.0.0.2", "10.0.0.1 10.0.0.2"),
            ("# none", ""),
        ] {
            let reader = Reader { max_hosts: 5, ..READER };
            assert_eq!(shown(&reader.parse(text, false).unwrap()), hosts);
        }
    }

    #[test]
    fn a_line_with_two_meanings_or_none_is_refused_with_its_cause() {
        for (line, cause) in [
            ("n[1-2] compute,all", "attributes of a genders file"),
            ("n1 rack1", "attributes of a genders file"),
            ("10.0.0.1 n1", "attributes of a genders file"),
            ("gpu[1-3] gpu80g", "attributes of a genders file"),
            ("gpu1 gpu80g", "attributes of a genders file"),
            ("a[1-3] a100", "attributes of a genders file"),
            ("a[001-003] a100", "attributes of a genders file"),
            ("a1 a100", "attributes of a genders file"),
            ("n[1-2] cuda12.4.1", "attributes of a genders file"),
            ("n[1-2] compute rack=7", "\"compute\" may be more hosts"),
            ("n1 slots=4, n2 slots=4", "\"n2\" may be a host"),
            ("n1 slots=4,n2", "\"n2\" may be a host"),
            ("n1 slots=4,10.0.0.2", "\"10.0.0.2\" may be a host"),
            ("n1@east 4", "HOST@CLUSTER"),
            ("n1:8,n2:7000", "numbers of both kinds"),
            ("rank 0=n1 slot=1", "expected an attribute"),
            ("n1 np=8 fat", "expected an attribute"),
            ("NodeName=n[1-2] CPUs=8", "expected a host"),
            ("8 n1", "expected a host"),
            ("n1 8 all.q@n1 UNDEFINED", "has no count"),
            ("+n0", "is not a host"),
            ("n1,8", "is not a host"),
            ("/* n1 */", "is not a host"),
            ("n[2-1]", "a range goes"),
            ("n[1-5]", "over 4 hosts"),
            ("n[1-3],m[1-3]", "over 4 hosts"),
        ] {
            let (number, problem) = READER.parse(&format!("\n{line}"), false).unwrap_err();
            assert!(number == 2 && problem.contains(cause), "{line}: {problem}");
        }
    }

    #[test]
    fn a_low_number_is_not_taken_for_a_count_where_ports_are_that_low() {
        let low = Reader { usual_port: 900, ..READER };
        assert_eq!(shown(&low.parse("n1:900", false).unwrap()), "n1:900");
        assert!(low.parse("n1:901", false).unwrap_err().1.contains("own port"));
    }
}
