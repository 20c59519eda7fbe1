//! The one layer that every gRPC call passes: it checks the permission, audits a change, and ends a
//! call that outlives its grant.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use tonic::{Code, Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{Access, Permission, client::Session};
use crate::{audit, grpc::error::failure};

/// What the services accept, with its frame's header.
const MAX_CHANGE_BYTES: usize = (4 << 20) + 5;

#[derive(Clone)]
pub(crate) struct Gate {
    routes: Routes,
    access: Arc<Access>,
    /// By path.
    rules: Arc<HashMap<String, Arc<Rule>>>,
}

struct Rule {
    method: String,
    permission: Option<Permission>,
    /// Only a change has one.
    describe: Option<audit::Describe>,
}

impl Gate {
    /// `methods` has each one's full service name, and its own.
    pub(crate) fn new(routes: Routes, methods: &[(String, String)], access: Arc<Access>) -> Self {
        let rules = methods.iter().map(|(service, method)| {
            let permission = Permission::needed_for(service, method);
            let rule = Rule { method: method.clone(), permission, describe: audit::change(method) };
            (format!("/{service}/{method}"), Arc::new(rule))
        });
        Self { routes, access, rules: Arc::new(rules.collect()) }
    }

    pub(crate) async fn call(self, mut request: Request<Body>) -> Response<Body> {
        let Some(rule) = self.rules.get(request.uri().path()).cloned() else {
            // This is how a newer client learns that the daemon is older.
            return Status::unimplemented("").into_http();
        };
        let Some(session) = request.extensions_mut().remove::<Session>() else {
            return Status::internal("the connection has no caller").into_http();
        };
        let call = Arc::new(Call { access: self.access, session, rule });
        let permission = match call.admit() {
            Ok(permission) => permission,
            Err(denial) => return call.deny(denial).into_http(),
        };
        request.extensions_mut().insert(call.session.caller.clone());
        let answer = call.answer(self.routes, request, permission);
        if call.session.caller.has_everything() {
            return answer.await;
        }
        let mut lapse = call.clone().lapse(permission).boxed();
        tokio::select! {
            biased;
            denial = &mut lapse => denial.into_http(),
            response = answer => response.map(|body| Body::new(Guarded { body, lapse: Some(lapse) })),
        }
    }
}

struct Call {
    access: Arc<Access>,
    session: Session,
    rule: Arc<Rule>,
}

impl Call {
    fn admit(&self) -> Result<Permission, Status> {
        let permission = self.rule.permission.ok_or_else(|| {
            let message = format!("no permission opens {}", self.rule.method);
            failure(Code::PermissionDenied, "NOT_PERMITTED", message, &[])
        })?;
        self.access.check(&self.session.caller, permission)?;
        // It may have been given its first grant since it connected.
        if let Some(place) = &self.session.place {
            place.leave();
        }
        Ok(permission)
    }

    async fn lapse(self: Arc<Self>, permission: Permission) -> Status {
        self.deny(self.access.lapse(&self.session.caller, permission).await)
    }

    fn deny(&self, denial: Status) -> Status {
        self.access.count_denial(self.rule.permission);
        self.access.audit.deny(&self.session.caller, &self.rule.method, &denial);
        if denial.code() == Code::Unauthenticated {
            self.session.dismiss.cancel();
        }
        denial
    }

    async fn answer(
        &self,
        routes: Routes,
        request: Request<Body>,
        permission: Permission,
    ) -> Response<Body> {
        let serve = |request: Request<Body>| {
            routes
                .oneshot(request)
                .map(|answer| answer.unwrap_or_else(|no: Infallible| match no {}))
        };
        let Some(describe) = self.rule.describe else { return serve(request).await };
        let (head, body) = request.into_parts();
        let message = axum::body::to_bytes(axum::body::Body::new(body), MAX_CHANGE_BYTES).await;
        let what = message.as_deref().ok().and_then(describe).unwrap_or_default();
        let change =
            self.access.audit.begin(&self.session.caller, &self.rule.method, permission, what);
        let response = match message {
            Ok(message) => {
                let body = Body::new(axum::body::Body::from(message));
                audit::within(Some(change.clone()), serve(Request::from_parts(head, body))).await
            }
            Err(error) => Status::out_of_range(format!(
                "the request is over 4 MiB, or was cut short: {error}"
            ))
            .into_http(),
        };
        // A call that fails before its first response has its status in the headers.
        change.end(Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok("")));
        response
    }
}

/// Responses that stop when the permission lapses.
struct Guarded {
    body: Body,
    /// `None` after the trailers.
    lapse: Option<BoxFuture<'static, Status>>,
}

impl http_body::Body for Guarded {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(lapse) = &mut self.lapse else { return Poll::Ready(None) };
        let Poll::Ready(denial) = lapse.poll_unpin(cx) else {
            return Pin::new(&mut self.body).poll_frame(cx);
        };
        (self.lapse, self.body) = (None, Body::empty());
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(denial.add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
