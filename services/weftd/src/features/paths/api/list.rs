//! ListPaths: pages of the ports' caches.

use std::{fmt, str::FromStr};

use tokio::task::coop;
use weft::{PortName, sa::Sa};
use weft_base::grpc::pagination::Page;
use weft_proto::v1::ListPathsResponse;

use super::convert;
use crate::features::paths::filter::Filter;

/// Where a list resumes: a port, and the position of its next path, if any.
pub(super) struct Cursor {
    port: PortName,
    next: Option<u32>,
}

pub(super) async fn page(engines: &Sa, filter: &Filter, page: &Page<Cursor>) -> ListPathsResponse {
    let mut found = Vec::new();
    for port in filter.ports(engines) {
        let mut next = match &page.after {
            Some(after) if *port.name() < after.port => None,
            Some(after) if *port.name() == after.port => after.next,
            _ => Some(0),
        };
        // One path at a time, since any may be the last of the page and needs its own cursor.
        while let Some(start) = next.filter(|_| found.len() < page.limit()) {
            let paths;
            (paths, next) = port.cached_paths(start, 1);
            if let Some(path) = paths.first().filter(|path| filter.matches(path)) {
                found.push((convert::cached(&port, path), port.name().clone(), next));
            }
            coop::consume_budget().await;
        }
    }
    let next_page_token =
        page.finish(&mut found, |(_, port, next)| Cursor { port: port.clone(), next: *next });
    ListPathsResponse { paths: found.into_iter().map(|(path, ..)| path).collect(), next_page_token }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.port)?;
        self.next.map_or(Ok(()), |next| next.fmt(f))
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (port, next) = text.rsplit_once(' ').ok_or(())?;
        Ok(Self { port: port.parse().map_err(drop)?, next: next.parse().ok() })
    }
}
