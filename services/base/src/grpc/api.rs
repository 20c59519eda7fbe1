//! A feature's gRPC calls, each with its permission and its audit rule.

use std::fmt::Debug;

use prost::Message;
use serde::Serialize;
use tonic::service::Routes;

use crate::{
    access::{Permission, budget::ITEM_HEADER_BYTES},
    audit::What,
};

/// One gRPC service, which [`calls!`](crate::calls) makes.
pub struct Api {
    pub add_to: Box<dyn FnOnce(Routes) -> Routes + Send>,
    pub rules: Vec<Rule>,
}

pub struct Rule {
    pub service: &'static str,
    pub method: String,
    pub permission: Permission,
    /// For an audited call, extracts what to record from the request's body.
    pub audit: Option<Describe>,
}

pub(super) type Describe = fn(&[u8]) -> Option<What>;

impl Rule {
    /// `handler` is the method's name in snake case.
    pub fn new(
        service: &'static str,
        handler: &str,
        permission: Permission,
        audit: Option<Describe>,
    ) -> Self {
        let capitalised = |word: &str| word[..1].to_uppercase() + &word[1..];
        Self { service, method: handler.split('_').map(capitalised).collect(), permission, audit }
    }

    pub(super) fn path(&self) -> String {
        format!("/{}/{}", self.service, self.method)
    }
}

/// Implements a generated service with the methods of the same names, and gives the type `into_api`
/// and `rules`. A call without a row does not compile, so none can lack a permission.
///
/// A row is `method(Request) -> Response: Permission;`. A response that is a stream is followed by
/// `as` and the service's name for that stream. A call that is audited ends in `, audit` and a function
/// that returns the request's subject, and removes from it what must not be stored.
#[macro_export]
macro_rules! calls {
    (
        impl $module:ident::{$service:ident, $server:ident} for $type:ty;
        $($method:ident($request:ty) -> $response:ty $(as $stream:ident)?: $permission:ident $(, audit $subject:expr)?;)+
    ) => {
        #[tonic::async_trait]
        impl weft_proto::v1::$module::$service for $type {
            $($(type $stream = $crate::calls!(@type $response, $stream);)?)+

            $(async fn $method(
                &self,
                request: tonic::Request<$request>,
            ) -> Result<tonic::Response<$crate::calls!(@type $response $(, $stream)?)>, tonic::Status> {
                let response = <$type>::$method(self, request.into_inner()).await?;
                Ok(tonic::Response::new($crate::calls!(@value response $(, $stream)?)))
            })+
        }

        impl $type {
            pub(crate) fn rules() -> Vec<$crate::grpc::Rule> {
                vec![$($crate::grpc::Rule::new(
                    weft_proto::v1::$module::SERVICE_NAME,
                    stringify!($method),
                    $crate::access::Permission::$permission,
                    None$(.or(Some(|body| $crate::grpc::describe::<$request>(body, $subject))))?,
                )),+]
            }

            pub(crate) fn into_api(self) -> $crate::grpc::Api {
                let server = weft_proto::v1::$module::$server::new(self);
                $crate::grpc::Api { add_to: Box::new(|routes| routes.add_service(server)), rules: Self::rules() }
            }
        }
    };
    (@type $response:ty) => { $response };
    (@type $response:ty, $stream:ident) => { $crate::grpc::stream::Statuses<$response> };
    (@value $response:ident) => { $response };
    (@value $response:ident, $stream:ident) => { $crate::grpc::stream::with_statuses($response) };
}

/// Describes a request for the audit. `subject` also removes what must not be stored.
pub fn describe<R: Message + Debug + Default + Serialize>(
    body: &[u8],
    subject: fn(&mut R) -> Option<String>,
) -> Option<What> {
    // The service reads only the first message, so the audit must ignore any others.
    let (&[_, length @ ..], rest) = body.split_first_chunk::<ITEM_HEADER_BYTES>()?;
    let mut request = R::decode(rest.get(..u32::from_be_bytes(length) as usize)?).ok()?;
    let subject = subject(&mut request).unwrap_or_default();
    // JSON has no form for an enum's unknown number, even in a field that the service ignores.
    let request = serde_json::to_string(&request).unwrap_or_else(|_| format!("{request:?}"));
    Some(What { subject, request })
}
