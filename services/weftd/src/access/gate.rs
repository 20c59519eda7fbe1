//! The one layer that every gRPC call passes: it checks the permission, charges the caller's
//! budget, audits a change, and ends a call that outlives its grant.

use std::{
    collections::HashMap,
    convert::Infallible,
    future::pending,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body::Frame;
use tonic::{Code, Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    Access, Permission,
    budget::{Budget, Charge, ITEM_HEADER_BYTES, Keeps, Metered, Overdraft},
    client::Session,
};
use crate::{
    audit,
    grpc::{
        body::{self, Filter, Next},
        error::failure,
        payload::MAX_ITEM,
    },
    serving,
};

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
        let admitted = call.admit().map_err(|denial| call.deny(denial));
        let charged = admitted.and_then(|(it, budget)| Ok((it, Charge::for_call(budget)?)));
        let (permission, charge) = match charged {
            Ok(charged) => charged,
            Err(refusal) => return refusal.into_http(),
        };
        let (keeps, overdraft) = match (call.rule.describe, permission) {
            (Some(_), _) => (Keeps::All, Overdraft::Allowed),
            (None, Permission::Data) => (Keeps::Largest, Overdraft::Allowed),
            (None, _) => (Keeps::Largest, Overdraft::Refused),
        };
        request.extensions_mut().insert(call.session.caller.clone());
        let request = request.map(|body| Metered::new(charge.clone(), keeps).around(body));
        let answer = serving::for_client(call.answer(self.routes, request, permission));
        let mut lapse: BoxFuture<'static, Status> = match call.session.caller.has_everything() {
            true => pending().boxed(),
            false => call.clone().lapse(permission).boxed(),
        };
        tokio::select! {
            biased;
            denial = &mut lapse => denial.into_http(),
            response = answer => {
                response.map(|body| Guarded { lapse: Some(lapse), charge, overdraft }.around(body))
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
    fn admit(&self) -> Result<(Permission, &Arc<Budget>), Status> {
        let budget = self.session.budget.as_ref().ok_or_else(|| {
            let caller = self.session.caller.name();
            let message = format!("weftd has no room for another connection from {caller}");
            failure(Code::ResourceExhausted, "TOO_MANY_CLIENTS", message, &[("caller", &caller)])
        })?;
        let permission = self.rule.permission.ok_or_else(|| {
            let message = format!("no permission opens {}", self.rule.method);
            failure(Code::PermissionDenied, "NOT_PERMITTED", message, &[])
        })?;
        self.access.check(&self.session.caller, permission)?;
        // It may have been given its first grant since it connected.
        if let Some(place) = &self.session.place {
            place.leave();
        }
        Ok((permission, budget))
    }

    async fn lapse(self: Arc<Self>, permission: Permission) -> Status {
        self.deny(self.access.lapse(&self.session.caller, permission).await)
    }

    fn deny(&self, denial: Status) -> Status {
        self.access.count_denial(self.rule.permission);
        self.access.audit.deny(&self.session.caller, &self.rule.method, &denial);
        if denial.code() == Code::Unauthenticated || self.session.budget.is_none() {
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
        let message =
            axum::body::to_bytes(axum::body::Body::new(body), MAX_ITEM + ITEM_HEADER_BYTES).await;
        let what = message.as_deref().ok().and_then(describe).unwrap_or_default();
        let change =
            self.access.audit.begin(&self.session.caller, &self.rule.method, permission, what);
        let response = match message {
            Ok(message) => {
                let body = Body::new(axum::body::Body::from(message));
                audit::within(Some(change.clone()), serve(Request::from_parts(head, body))).await
            }
            Err(error) => unread(error).into_http(),
        };
        // A call that fails before its first response has its status in the headers.
        change.end(Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok("")));
        response
    }
}

/// Why a change's request could not be read.
fn unread(error: axum::Error) -> Status {
    let message = format!("the request is over 4 MiB, or was cut short: {error}");
    let status = Status::try_from_error(error.into()).ok();
    let over_budget = status.filter(|status| status.code() == Code::ResourceExhausted);
    over_budget.unwrap_or_else(|| Status::out_of_range(message))
}

/// Responses that stop when the permission lapses, or the caller leaves too many unread.
struct Guarded {
    /// `None` after the trailers.
    lapse: Option<BoxFuture<'static, Status>>,
    charge: Arc<Charge>,
    overdraft: Overdraft,
}

impl Filter for Guarded {
    fn poll_next(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Next> {
        let Some(lapse) = &mut self.lapse else { return Poll::Ready(None) };
        let denial = match lapse.poll_unpin(cx) {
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
        (self.lapse, *body) = (None, Body::empty());
        Poll::Ready(body::trailers(&denial))
    }
}
