//! CreateConnection's options, and its retries by `request_id`.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use prost::Message;
use weft::{ConnectOptions, Id};
use weft_base::{
    error::{ApiError, invalid},
    time::duration_from_proto,
};
use weft_host::sysfs::Sysfs;
use weft_proto::v1::CreateConnectionRequest;

use super::source;
use crate::dataplane::{
    address,
    errors::{library_error, reused_request_id},
    fields,
};

const REMEMBERED_REQUEST_IDS: usize = 4096;

pub(super) async fn connect_options(
    sysfs: &Sysfs,
    request: &CreateConnectionRequest,
) -> Result<ConnectOptions, ApiError> {
    let mut options = ConnectOptions::new(address::resolve("address", &request.address).await?);
    options.transports = fields::transports("transports", &request.transports)?;
    options.protocol = fields::choice("protocol", request.protocol)?.unwrap_or_default();
    if let Some(timeout) = request.timeout {
        options.timeout = duration_from_proto(
            "timeout",
            timeout,
            Duration::from_millis(1)..=Duration::from_secs(600),
        )?;
    }
    options.client_id = request.client_id;
    options.private_data = request.private_data.to_vec();
    options.source_ip = fields::ip("source_ip", &request.source_ip)?;
    if !request.port.is_empty() {
        if options.source_ip.is_some() {
            return Err(invalid("port", "cannot be given with source_ip"));
        }
        options.source_ip =
            Some(source::on_port(sysfs.clone(), &request.port, options.address.ip()).await?);
    }
    let class = request.traffic_class.map(u8::try_from).transpose();
    options.traffic_class = class.map_err(|_| invalid("traffic_class", "must be 0 to 255"))?;
    Ok(options)
}

/// The connections that recent calls made, by their `request_id`.
#[derive(Default)]
pub(super) struct Created {
    /// Each id has the digest of its call's arguments.
    ids: HashMap<String, (Id, u64)>,
    order: VecDeque<String>,
}

impl Created {
    pub(super) fn once(
        &mut self,
        request_id: String,
        arguments: u64,
        create: impl FnOnce() -> Result<Id, weft::Error>,
    ) -> Result<Id, ApiError> {
        match self.ids.get(&request_id) {
            Some(&(id, earlier)) if earlier == arguments => return Ok(id),
            Some((id, _)) => {
                return Err(reused_request_id(format_args!("connection {id}")));
            }
            None => {}
        }
        let id = create().map_err(library_error)?;
        if !request_id.is_empty() {
            if self.order.len() == REMEMBERED_REQUEST_IDS {
                self.order.pop_front().and_then(|oldest| self.ids.remove(&oldest));
            }
            self.order.push_back(request_id.clone());
            self.ids.insert(request_id, (id, arguments));
        }
        Ok(id)
    }
}

/// Hashes the arguments except `no_wait`, which does not affect the connection.
pub(super) fn digest(request: &CreateConnectionRequest) -> u64 {
    let arguments = CreateConnectionRequest { no_wait: false, ..request.clone() };
    BuildHasherDefault::<DefaultHasher>::new().hash_one(arguments.encode_to_vec())
}
