//! Changes to a listener's rules. Those to a declared listener override the file until they are reset.

use prost::Message;
use weft_base::{
    error::{ApiError, failure},
    store::StoreError,
    time::own_duration,
};
use weft_proto::v1;

use super::{ListenerReason, table::StoredListener};

/// Gives `record` the values that `from` has in `fields`.
pub(super) fn set(record: &mut v1::Listener, from: &v1::Listener, fields: &[impl AsRef<str>]) {
    let fields = fields.iter().map(AsRef::as_ref);
    fields.clone().for_each(|field| copy(record, from, field));
    if record.source() == v1::ResourceSource::File {
        record.overridden_fields.extend(fields.map(str::to_owned));
        record.overridden_fields.sort();
        record.overridden_fields.dedup();
    }
}

/// Resets `fields` to the file's values.
pub(super) fn reset(stored: &mut StoredListener, fields: &[&str]) -> Result<(), ApiError> {
    if !stored.is_declared() {
        let message = format!(
            "the listener {:?} was created through the API, so it has no values in the file",
            stored.record.name
        );
        return Err(failure(ListenerReason::NotDeclared, message, &[]));
    }
    let file = v1::Listener::decode(&*stored.requested).map_err(|_| StoreError::Damaged)?;
    fields.iter().for_each(|field| copy(&mut stored.record, &file, field));
    stored.record.overridden_fields.retain(|field| !fields.contains(&field.as_str()));
    Ok(())
}

/// The rules, for an event.
pub(super) fn describe(record: &v1::Listener) -> String {
    let rules = format!(
        "policy {}, backlog {}, decision timeout {:?}, allowed networks: {}",
        record.policy().as_str_name().trim_start_matches("POLICY_").to_lowercase(),
        record.backlog,
        own_duration(record.decision_timeout),
        if record.allowed_networks.is_empty() {
            "any".into()
        } else {
            record.allowed_networks.join(", ")
        },
    );
    match record.overridden_fields.as_slice() {
        [] => rules,
        fields => format!("{rules}; the API overrides the file in {}", fields.join(", ")),
    }
}

fn copy(to: &mut v1::Listener, from: &v1::Listener, field: &str) {
    match field {
        "policy" => to.policy = from.policy,
        "reject_reason" => to.reject_reason.clone_from(&from.reject_reason),
        "backlog" => to.backlog = from.backlog,
        "allowed_networks" => to.allowed_networks.clone_from(&from.allowed_networks),
        "decision_timeout" => to.decision_timeout = from.decision_timeout,
        // A later version may have stored it.
        _ => {}
    }
}
