//! The status page. The server renders all of it, and the reader's choices are in the URL. Its one
//! script fetches the same page again, and changes only what differs.

mod layout;
pub mod table;
pub mod verdict;
mod view;
pub mod widgets;

use std::{
    future::ready,
    sync::{Arc, LazyLock, OnceLock},
    time::{Duration, Instant, SystemTime},
};

use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, StatusCode, Uri, header},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use maud::{Markup, html};
use sha2::{Digest, Sha256};
use tokio::{sync::Mutex, time::timeout};
use tonic::service::Routes;
use weft_proto::v1::{Finding, GetNodeRequest, Node, node_service_client::NodeServiceClient};

use self::{
    verdict::{Trouble, Verdict},
    widgets::Tone,
};
use crate::{
    access::{Access, HttpClient},
    error::ApiError,
    health::Health,
    text,
};

pub use self::view::View;

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("script.js");
/// Requests within this time share one reading, to limit the load on the worker.
const FRESH: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(5);

/// Allows the page's own style, script and empty icon, and requests to its own server.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|it| BASE64_STANDARD.encode(Sha256::digest(it)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; \
         frame-ancestors 'none'"
    )
});

/// Reads one feature's part of the page.
pub type Section = Box<dyn Fn(Reader) -> BoxFuture<'static, Result<Part, ApiError>> + Send + Sync>;

/// What a section reads from. It must use only the calls that `view` permits.
#[derive(Clone)]
pub struct Reader {
    pub api: Routes,
    pub node: Arc<Node>,
    /// Those of the verdict, so that no section calls a thing faulty that the verdict does not.
    pub findings: Arc<[Finding]>,
    pub time: SystemTime,
}

/// What a section has read.
pub struct Part {
    verdict: Option<Verdict>,
    troubles: Vec<Trouble>,
    tiles: Markup,
    body: Box<dyn Fn(View) -> BoxFuture<'static, Markup> + Send + Sync>,
}

impl Part {
    pub fn new(tiles: Markup, body: impl Fn(&View) -> Markup + Send + Sync + 'static) -> Self {
        Self::for_view(tiles, move |view| ready(body(&view)))
    }

    /// A part whose body makes calls that depend on the [`View`].
    pub fn for_view<F>(tiles: Markup, body: impl Fn(View) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Markup> + Send + 'static,
    {
        let body = Box::new(move |view| body(view).boxed());
        Self { verdict: None, troubles: Vec::new(), tiles, body }
    }

    /// Only the first section gives one.
    pub fn with_verdict(self, verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..self }
    }

    /// Keeps the first few, so that one kind of trouble cannot hide the others.
    pub fn with_troubles(self, troubles: impl IntoIterator<Item = Trouble>) -> Self {
        Self { troubles: troubles.into_iter().take(verdict::MAX_TROUBLES).collect(), ..self }
    }
}

pub fn section<F>(read: impl Fn(Reader) -> F + Send + Sync + 'static) -> Option<Section>
where
    F: Future<Output = Result<Part, ApiError>> + Send + 'static,
{
    Some(Box::new(move |reader| read(reader).boxed()))
}

struct Attached {
    node: Option<Arc<Node>>,
    api: Routes,
    sections: Vec<Section>,
    access: Arc<Access>,
    last: Mutex<Option<(Instant, Outcome)>>,
}

/// An error says why there is no page at all.
type Outcome = Result<Arc<Reading>, String>;

struct Reading {
    reader: Reader,
    verdict: Verdict,
    parts: Vec<Part>,
    /// Why the other parts could not be read.
    problems: Vec<String>,
}

impl Attached {
    async fn render(&self, health: &Health, view: View) -> Result<Markup, String> {
        let reading = {
            let mut last = self.last.lock().await;
            match last.as_ref().filter(|(finished, _)| finished.elapsed() < FRESH) {
                Some((_, outcome)) => outcome.clone()?,
                None => {
                    let outcome = self.read(health).await.map(Arc::new);
                    last.insert((Instant::now(), outcome)).1.clone()?
                }
            }
        };
        let bodies = reading.parts.iter().map(|part| in_time((part.body)(view.clone()).map(Ok)));
        let bodies = join_all(bodies).await.into_iter();
        let bodies = bodies.map(|body| body.unwrap_or_else(|why| layout::missing(&why)));
        Ok(layout::page(&reading, bodies, &view))
    }

    async fn read(&self, health: &Health) -> Result<Reading, String> {
        let (node, ready) = tokio::join!(in_time(self.node()), health.ready());
        let unready = ready.err().map(|why| match health.is_stopping() {
            true => format!("{} is stopping", crate::program()),
            false => format!("{} is not ready: {why}", crate::program()),
        });
        let node = node.map_err(|why| unready.clone().unwrap_or(why))?;
        let (api, time) = (self.api.clone(), SystemTime::now());
        let mut reader = Reader { api, node, findings: Arc::default(), time };

        let (mut sections, mut outcomes) = (self.sections.iter(), Vec::new());
        let mut verdict = Verdict::new(Tone::Warn, "There is no verdict", html! {});
        if let Some(read) = sections.next() {
            let mut first = in_time(read(reader.clone())).await;
            verdict = first.as_mut().ok().and_then(|it| it.verdict.take()).unwrap_or(verdict);
            outcomes.push(first);
        }
        if let Some(title) = unready {
            (verdict.tone, verdict.title) = (Tone::Bad, title);
        }
        reader.findings = verdict.findings.clone();
        outcomes.extend(join_all(sections.map(|read| in_time(read(reader.clone())))).await);

        let mut problems =
            Vec::from_iter(outcomes.iter().filter_map(|it| it.as_ref().err()).cloned());
        problems.dedup();
        Ok(Reading { reader, verdict, parts: outcomes.into_iter().flatten().collect(), problems })
    }

    async fn node(&self) -> Result<Arc<Node>, ApiError> {
        if let Some(node) = &self.node {
            return Ok(node.clone());
        }
        let mut client = NodeServiceClient::new(self.api.clone());
        Ok(client.get_node(GetNodeRequest {}).await?.into_inner().node.unwrap_or_default().into())
    }
}

async fn in_time<T>(read: impl Future<Output = Result<T, ApiError>>) -> Result<T, String> {
    let late = |_| format!("{} did not answer in time", crate::program());
    timeout(DEADLINE, read).await.map_err(late)?.map_err(|error| error.to_string())
}

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Page(Arc<OnceLock<Attached>>);

impl Page {
    /// Until this is called, the page says that the daemon is starting. `api` has no access checks.
    /// The first section gives the verdict.
    pub fn attach(&self, api: Routes, sections: Vec<Section>, access: Arc<Access>) {
        self.0.get_or_init(|| Attached {
            node: None,
            api,
            sections,
            access,
            last: Mutex::default(),
        });
    }

    /// The same for a service that has no `GetNode`. `node` fills the page's header.
    pub fn attach_as(&self, node: Node, api: Routes, sections: Vec<Section>, access: Arc<Access>) {
        let node = Some(node.into());
        self.0.get_or_init(|| Attached { node, api, sections, access, last: Mutex::default() });
    }

    pub(crate) fn access(&self) -> Option<Arc<Access>> {
        self.0.get().map(|attached| attached.access.clone())
    }
}

pub(crate) async fn serve(
    State((page, health)): State<(Page, Health)>,
    Extension(client): Extension<HttpClient>,
    headers: HeaderMap,
    uri: Uri,
) -> Response {
    let Some(attached) = page.0.get() else {
        return respond(Err(format!("{} is starting", crate::program())));
    };
    match attached.access.admit_to_page(&client, &headers).await {
        Ok(()) => {
            respond(attached.render(&health, View::of(uri.query().unwrap_or_default())).await)
        }
        // Plain text, since a page that refreshes would fill the audit with refusals.
        Err((status, why)) => {
            let headers = [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
            (status, headers, text::line(&why) + "\n").into_response()
        }
    }
}

fn respond(rendered: Result<Markup, String>) -> Response {
    let (status, markup) = match rendered {
        Ok(markup) => (StatusCode::OK, markup),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, layout::unavailable(&why)),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (status, headers, Html(markup.into_string())).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_daemon_that_is_starting_says_so() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let client = Extension(HttpClient::plain(&socket).unwrap());
        let state = State((Page::default(), Health::waiting_for("the database", Default::default)));
        let response = serve(state, client, HeaderMap::new(), Uri::default()).await;
        assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        assert!(String::from_utf8_lossy(&body).contains("weftd is starting"));
    }
}
