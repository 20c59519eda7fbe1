//! CreateConnection's options, and its retries by `request_id`.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use prost::Message;
use weft::{ConnectOptions, Id};
use weft_base::error::{Result, invalid};
use weft_proto::v1::CreateConnectionRequest;

use super::{Connections, source};
use crate::dataplane::{
    address,
    errors::{library_error, reused_request_id},
    fields,
};

/// Limit (Listeners and connections): A connect's timeout.
/// Past it: `INVALID_ARGUMENT`
const MAX_TIMEOUT: Duration = Duration::from_secs(600);
/// Limit (gRPC calls): Connects whose `request_id` is remembered.
/// Past it: The oldest is forgotten, so a retry of it connects again.
const REMEMBERED_REQUEST_IDS: usize = 4096;

impl Connections {
    pub(crate) async fn connect_options(
        &self,
        request: &CreateConnectionRequest,
    ) -> Result<ConnectOptions> {
        let mut options = ConnectOptions::new(address::resolve("address", &request.address).await?);
        options.transports = fields::transports("transports", &request.transports)?;
        options.protocol = fields::choice("protocol", request.protocol)?.unwrap_or_default();
        options.timeout =
            fields::duration("timeout", request.timeout, options.timeout, MAX_TIMEOUT)?;
        options.client_id = request.client_id;
        options.private_data = request.private_data.to_vec();
        options.source_ip = fields::ip("source_ip", &request.source_ip)?;
        if !request.port.is_empty() {
            if options.source_ip.is_some() {
                return Err(invalid("port", "cannot be given with source_ip"));
            }
            let source = source::on_port(self.sysfs.clone(), &request.port, options.address.ip());
            options.source_ip = Some(source.await?);
        }
        let class = request.traffic_class.map(u8::try_from).transpose();
        options.traffic_class = class.map_err(|_| invalid("traffic_class", "must be 0 to 255"))?;
        Ok(options)
    }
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
    ) -> Result<Id> {
        match self.ids.get(&request_id) {
            Some(&(id, earlier)) if earlier == arguments => return Ok(id),
            Some((id, _)) => return Err(reused_request_id(format_args!("connection {id}"))),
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
