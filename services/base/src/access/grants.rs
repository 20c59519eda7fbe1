//! The settings that grant permissions.

use std::fmt::{self, Display};

use nix::unistd::{Group, User};

use super::{Permission, Settings};
use crate::settings::Input;

/// Whom a permission is granted to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grantee {
    User(u32),
    Group(u32),
    Certificate(String),
    /// A `user:` or `group:` that was not found. This is not an error, so that weftd starts while a directory
    /// server is down.
    Unknown(String),
}

impl Grantee {
    /// Can block on a directory server.
    fn parse(text: &str) -> Result<Self, String> {
        let forms =
            || format!("expected user:NAME, uid:N, group:NAME, gid:N or cert:NAME, not {text:?}");
        let (kind, name) =
            text.split_once(':').filter(|(_, name)| !name.is_empty()).ok_or_else(forms)?;
        let found = match kind {
            "uid" => Some(Self::User(name.parse().map_err(|_| forms())?)),
            "gid" => Some(Self::Group(name.parse().map_err(|_| forms())?)),
            "user" => User::from_name(name).ok().flatten().map(|it| Self::User(it.uid.as_raw())),
            "group" => Group::from_name(name).ok().flatten().map(|it| Self::Group(it.gid.as_raw())),
            "cert" => Some(Self::Certificate(name.into())),
            _ => return Err(forms()),
        };
        Ok(found.unwrap_or_else(|| Self::Unknown(text.into())))
    }
}

/// A grant to an unknown user or group.
pub struct UnknownGrantee<'a> {
    permission: Permission,
    name: &'a str,
}

impl Display for UnknownGrantee<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "access.{} names {}, which this node does not know", self.permission, self.name)
    }
}

fn items(input: &Input) -> Vec<&str> {
    match input {
        Input::Text(text) if text.trim().is_empty() => Vec::new(),
        _ => input.list(),
    }
}

pub(super) fn grantees(input: &Input) -> Result<Vec<Grantee>, String> {
    items(input).into_iter().map(Grantee::parse).collect()
}

pub(super) fn permissions(input: &Input) -> Result<Vec<Permission>, String> {
    let named = |name| Permission::ALL.into_iter().find(|it| it.name() == name);
    match items(input).as_slice() {
        ["all"] => Ok(Permission::ALL.into()),
        names => names.iter().map(|&name| named(name)).collect::<Option<_>>().ok_or_else(|| {
            format!("expected all, or a list of view, resolve, admit, data and admin, not {input}")
        }),
    }
}

impl Settings {
    pub fn grantees(&self, permission: Permission) -> &[Grantee] {
        match permission {
            Permission::View => &self.access_view.value,
            Permission::Resolve => &self.access_resolve.value,
            Permission::Admit => &self.access_admit.value,
            Permission::Data => &self.access_data.value,
            Permission::Admin => &self.access_admin.value,
        }
    }

    pub fn grants_to_local_users(&self) -> bool {
        let mut all = Permission::ALL.into_iter().flat_map(|it| self.grantees(it));
        all.any(|grantee| matches!(grantee, Grantee::User(_) | Grantee::Group(_)))
    }

    pub fn unknown_grantees(&self) -> impl Iterator<Item = UnknownGrantee<'_>> {
        Permission::ALL.into_iter().flat_map(|permission| {
            self.grantees(permission).iter().filter_map(move |grantee| match grantee {
                Grantee::Unknown(name) => Some(UnknownGrantee { permission, name }),
                _ => None,
            })
        })
    }

    /// What `grpc.allow_insecure_remote` and `http.allow_insecure_remote` expose, if anything.
    pub fn describe_exposure(&self) -> Option<String> {
        let granted = &self.access_insecure_remote.value;
        let names = granted.iter().map(|it| it.name()).collect::<Vec<_>>().join(", ");
        let grpc = self.exposed_grpc().filter(|_| !granted.is_empty());
        let grpc = grpc.map(|address| format!("anyone who can reach {address} has {names}"));
        let is_open = self.http_status_page.value
            && self.http_allow_insecure_remote.value
            && granted.contains(&Permission::View);
        let page =
            self.http_listen.value.filter(|it| is_open && !it.ip().to_canonical().is_loopback());
        let page =
            page.map(|address| format!("anyone who can reach {address} reads the status page"));
        let exposed: Vec<_> = grpc.into_iter().chain(page).collect();
        (!exposed.is_empty()).then(|| format!("without TLS, {}", exposed.join(", and ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grantee_needs_its_kind_and_an_unknown_name_is_kept() {
        assert_eq!(
            grantees(&"user:root, gid:7,cert:spiffe://a/b,group:no such".into()).unwrap(),
            [
                Grantee::User(0),
                Grantee::Group(7),
                Grantee::Certificate("spiffe://a/b".into()),
                Grantee::Unknown("group:no such".into())
            ]
        );
        for bad in ["alice", "uid:alice", "uid:-1", "cert:", "role:a", "uid:1,"] {
            assert!(grantees(&bad.into()).unwrap_err().starts_with("expected user:"), "{bad}");
        }
        assert!(permissions(&"view,root".into()).is_err());
    }
}
