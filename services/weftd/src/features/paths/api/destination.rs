//! Destinations as requests write them.

use std::net::Ipv6Addr;

use weft::sa::{Destination, InvalidAddress};
use weft_base::{
    error::{Result, invalid},
    text::clip,
};
use weft_client::hostlist::{self, MAX_NAME_BYTES};

/// Limit (Paths): Destinations per call.
/// Past it: `INVALID_ARGUMENT`
pub(super) const MAX_DESTINATIONS: usize = 100_000;
/// Marks an IPv6 address, which would otherwise be taken for a GID.
const IP_PREFIX: &str = "ip:";

/// One destination of a request.
pub(super) struct Target {
    pub(super) text: String,
    /// The LID or GID. `None` for a name or an IP address.
    pub(super) address: Option<Destination>,
}

impl Target {
    /// What to look up when there is no `address`.
    pub(super) fn name(&self) -> &str {
        self.text.strip_prefix(IP_PREFIX).unwrap_or(&self.text)
    }
}

/// Reads the whole of a request's `field`, so that a bad item refuses the call before it acts.
pub(super) fn read(field: &str, lists: &[String]) -> Result<Vec<Target>> {
    let mut targets = Vec::with_capacity(lists.len().min(MAX_DESTINATIONS));
    for (index, list) in lists.iter().enumerate() {
        let refuse = |text: &str, problem: &dyn std::fmt::Display| {
            let problem = format!("cannot use {:?}: {problem}", clip(text.into(), MAX_NAME_BYTES));
            invalid(&format!("{field}[{index}]"), problem)
        };
        let texts = match hostlist::expand(list, MAX_DESTINATIONS - targets.len()) {
            Ok(texts) => texts,
            Err(hostlist::Error::TooMany) => {
                let problem = format!("they stand for more than {MAX_DESTINATIONS} destinations");
                return Err(invalid(field, problem));
            }
            Err(error) => return Err(refuse(list, &error)),
        };
        for text in texts {
            let address = address(&text).map_err(|problem| refuse(&text, &problem))?;
            targets.push(Target { text, address });
        }
    }
    Ok(targets)
}

fn address(text: &str) -> Result<Option<Destination>, String> {
    if let Some(address) = text.strip_prefix(IP_PREFIX) {
        let problem = |_| format!("what follows {IP_PREFIX} must be an IPv6 address");
        return address.parse::<Ipv6Addr>().map(|_| None).map_err(problem);
    }
    match text.parse() {
        Ok(address) => Ok(Some(address)),
        Err(InvalidAddress::Destination) if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            Err(InvalidAddress::Lid.to_string())
        }
        Err(InvalidAddress::Destination) if text.bytes().all(|b| b.is_ascii_graphic()) => Ok(None),
        Err(InvalidAddress::Destination) => Err("a name is printable ASCII, with no spaces".into()),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lids_and_gids_need_no_lookup() {
        let list = "12,fe80::1,gpu-1,10.0.0.1,ip:fe80::1,12a".to_owned();
        let targets = read("to", &[list]).unwrap();
        let names = targets.iter().filter(|target| target.address.is_none()).map(Target::name);
        assert_eq!(names.collect::<Vec<_>>(), ["gpu-1", "10.0.0.1", "fe80::1", "12a"]);
    }

    #[test]
    fn a_bad_item_is_named_with_its_cause() {
        for (list, message) in [
            ("[0-2]", r#"to[1]: cannot use "0": a LID is"#),
            ("99999999999", r#"to[1]: cannot use "99999999999": a LID is"#),
            ("fe80:::1", r#"to[1]: cannot use "fe80:::1": a GID is"#),
            ("ip:gpu1", r#"to[1]: cannot use "ip:gpu1": what follows"#),
            ("a bé", r#"to[1]: cannot use "bé": a name is"#),
            ("gpu[2-1]", r#"to[1]: cannot use "gpu[2-1]": a range goes"#),
            ("gpu[1-100000]", "to: they stand for more than 100000"),
        ] {
            let status = read("to", &["2".into(), list.into()]).err().unwrap();
            assert!(status.message().starts_with(message), "{status:?}");
        }
    }
}
