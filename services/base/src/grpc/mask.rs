//! Field masks of update calls.

use pbjson_types::FieldMask;

use crate::error::{ApiError, invalid};

/// The fields that an update changes, from its `update_mask`.
///
/// `fields` names those that can change, each with whether the request gives it a value. No mask
/// means those that have one, and `*` means all. An update of nothing is refused.
pub fn fields_to_update(
    mask: Option<&FieldMask>,
    fields: &[(&'static str, bool)],
) -> Result<Vec<&'static str>, ApiError> {
    let paths = mask.map_or(&[][..], |mask| &mask.paths);
    let names = || fields.iter().map(|&(name, _)| name);
    let refuse = |problem: &str| {
        let names = names().collect::<Vec<_>>().join(", ");
        invalid("update_mask", format_args!("{problem}; the fields that can change are {names}"))
    };
    if paths == ["*"] {
        return Ok(names().collect());
    }
    if let Some(path) = paths.iter().find(|path| !names().any(|name| name == *path)) {
        return Err(refuse(&format!("{path:?} cannot be updated")));
    }
    let is_chosen = |&(name, has_value): &(&'static str, bool)| {
        if paths.is_empty() { has_value } else { paths.iter().any(|path| path == name) }
    };
    let chosen: Vec<_> = fields.iter().copied().filter(is_chosen).map(|(name, _)| name).collect();
    if chosen.is_empty() { Err(refuse("there is nothing to update")) } else { Ok(chosen) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(paths: &[&str]) -> Result<Vec<&'static str>, String> {
        let mask = FieldMask { paths: paths.iter().map(|&path| path.into()).collect() };
        fields_to_update(Some(&mask), &[("depth", true), ("retries", false)])
            .map_err(|status| status.message().into())
    }

    #[test]
    fn a_mask_chooses_fields_whether_or_not_they_have_values() {
        assert_eq!(update(&[]).unwrap(), ["depth"]);
        assert_eq!(update(&["retries", "retries"]).unwrap(), ["retries"]);
        assert_eq!(update(&["*"]).unwrap(), ["depth", "retries"]);
    }

    #[test]
    fn an_unknown_field_and_an_empty_update_are_refused() {
        assert_eq!(
            update(&["depth", "name"]).unwrap_err(),
            r#"update_mask: "name" cannot be updated; the fields that can change are depth, retries"#
        );
        assert!(fields_to_update(None, &[("depth", false)]).is_err());
    }
}
