//! The one layer that every gRPC call passes: it checks the permission, charges the caller's
//! budget, audits a change, and ends a call that outlives its grant.

use std::{
    convert::Infallible,
    future::pending,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body::Frame;
use tonic::{Code, body::Body, service::Routes};
use tower::ServiceExt;

use super::{MAX_ITEM, Rule};
use crate::{
    access::{
        Access, AccessReason, Permission,
        budget::{Budget, Charge, ITEM_HEADER_BYTES, Keeps, Metered, Overdraft},
        caller::CALLER,
        client::Session,
    },
    audit,
    body::{self, Filter, Next},
    error::{ApiError, failure},
    serving,
};

#[derive(Clone)]
pub(super) struct Gate {
    routes: Routes,
    access: Arc<Access>,
}

impl Gate {
    pub(super) fn new(routes: Routes, access: Arc<Access>) -> Self {
        Self { routes, access }
    }

    /// `rule` is `None` for a method that this service lacks.
    pub(super) async fn call(
        self,
        rule: Option<Arc<Rule>>,
        mut request: Request<Body>,
    ) -> Response<Body> {
        let Some(rule) = rule else {
            // This is how a newer client learns that the daemon is older.
            return ApiError::without_reason(Code::Unimplemented, "").into_http();
        };
        let Some(session) = request.extensions_mut().remove::<Session>() else {
            return ApiError::without_reason(Code::Internal, "the connection has no caller")
                .into_http();
        };
        let permission = rule.permission;
        let call = Arc::new(Call { access: self.access, session, rule });
        let admitted = call.admit().map_err(|denial| call.deny(denial));
        let charge = match admitted.and_then(Charge::for_call) {
            Ok(charge) => charge,
            Err(refusal) => return refusal.into_http(),
        };
        let (keeps, overdraft) = match (call.rule.audit, permission) {
            (Some(_), _) => (Keeps::All, Overdraft::Allowed),
            (None, Permission::Data) => (Keeps::Largest, Overdraft::Allowed),
            (None, _) => (Keeps::Largest, Overdraft::Refused),
        };

        let request = request.map(|body| Metered::new(charge.clone(), keeps).around(body));
        let answer = CALLER.scope(call.session.caller.clone(), call.answer(self.routes, request));
        let answer = serving::for_client(answer);
        let mut revoked: BoxFuture<'static, ApiError> = match call.session.caller.has_everything() {
            true => pending().boxed(),
            false => call.clone().revoked().boxed(),
        };
        tokio::select! {
            biased;
            denial = &mut revoked => denial.into_http(),
            response = answer => {
                response.map(|body| Guarded { revoked: Some(revoked), charge, overdraft }.around(body))
            }
        }
    }
}

struct Call {
    access: Arc<Access>,
    session: Session,
    rule: Arc<Rule>,
}

impl Call {
    fn admit(&self) -> Result<&Arc<Budget>, ApiError> {
        let budget = self.session.budget.as_ref().ok_or_else(|| {
            let caller = self.session.caller.name();
            let message = format!("weftd has no room for another connection from {caller}");
            failure(AccessReason::TooManyClients, message, &[("caller", &caller)])
        })?;

        self.access.check(&self.session.caller, self.rule.permission)?;
        // The caller may have received its first grant since it connected.
        if let Some(unauthorised) = &self.session.unauthorised {
            unauthorised.release();
        }
        Ok(budget)
    }

    async fn revoked(self: Arc<Self>) -> ApiError {
        self.deny(self.access.revoked(&self.session.caller, self.rule.permission).await)
    }

    fn deny(&self, denial: ApiError) -> ApiError {
        self.access.count_denial(self.rule.permission);
        self.access.audit.deny(self.session.caller.audited(), &self.rule.method, &denial);
        if denial.code() == Code::Unauthenticated || self.session.budget.is_none() {
            self.session.close.cancel();
        }
        denial
    }

    async fn answer(&self, routes: Routes, request: Request<Body>) -> Response<Body> {
        let serve = |request: Request<Body>| {
            routes
                .oneshot(request)
                .map(|answer| answer.unwrap_or_else(|no: Infallible| match no {}))
        };
        let Some(describe) = self.rule.audit else { return serve(request).await };
        let (head, body) = request.into_parts();
        let message =
            axum::body::to_bytes(axum::body::Body::new(body), MAX_ITEM + ITEM_HEADER_BYTES).await;
        let what = message.as_deref().ok().and_then(describe).unwrap_or_default();
        let change = self.access.audit.begin(
            self.session.caller.audited(),
            &self.rule.method,
            self.rule.permission.name(),
            what,
        );
        let response = match message {
            Ok(message) => {
                let body = Body::new(axum::body::Body::from(message));
                audit::within(Some(change.clone()), serve(Request::from_parts(head, body))).await
            }
            Err(error) => unread(error).into_http(),
        };
        // A call that fails before its first response has its status in the headers.
        match tonic::Status::from_header_map(response.headers()) {
            Some(status) => change.end(status.code(), status.message()),
            None => change.end(Code::Ok, ""),
        }
        response
    }
}

/// Why a change's request could not be read.
fn unread(error: axum::Error) -> ApiError {
    let message = format!("the request is over 4 MiB, or was cut short: {error}");
    let status = tonic::Status::try_from_error(error.into()).ok().map(ApiError::from);
    let over_budget = status.filter(|status| status.code() == Code::ResourceExhausted);
    over_budget.unwrap_or_else(|| ApiError::without_reason(Code::OutOfRange, message))
}

/// Ends a response stream when the permission is lost, or the caller leaves too much unread.
struct Guarded {
    /// `None` after the trailers.
    revoked: Option<BoxFuture<'static, ApiError>>,
    charge: Arc<Charge>,
    overdraft: Overdraft,
}

impl Filter for Guarded {
    fn poll_next(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Next> {
        let Some(revoked) = &mut self.revoked else { return Poll::Ready(None) };
        let denial = match revoked.poll_unpin(cx) {
            Poll::Ready(denial) => denial,
            Poll::Pending => {
                let frame = serving::for_client_now(|| body::poll(body, cx));
                let bytes = match ready!(frame).transpose()?.map(Frame::into_data) {
                    Some(Ok(bytes)) => bytes,
                    Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                    None => return Poll::Ready(None),
                };
                match self.charge.for_response(bytes, self.overdraft) {
                    Ok(bytes) => return Poll::Ready(Some(Ok(Frame::data(bytes)))),
                    Err(refusal) => refusal,
                }
            }
        };
        (self.revoked, *body) = (None, Body::empty());
        Poll::Ready(body::trailers(denial))
    }
}
