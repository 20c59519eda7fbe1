//! The status page. It has no script, so nothing that a peer wrote can run: it refreshes by
//! reloading, and keeps what its reader chose in the URL.

mod layout;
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
    future::{BoxFuture, join_all, try_join_all},
};
use maud::Markup;
use sha2::{Digest, Sha256};
use tokio::{sync::Mutex, time::timeout};
use tonic::service::Routes;
use weft_proto::v1::{GetNodeRequest, Node, node_service_client::NodeServiceClient};
use weft_protocol::Id;

use crate::{
    access::{Access, HttpClient},
    error::ApiError,
    text,
};

const STYLE: &str = include_str!("style.css");
/// The most rows of one list.
pub const MAX_ROWS: i32 = 50;
/// Requests within this time share one reading, to limit the load on the worker.
const FRESH: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(5);

/// Allows the page's own style and its empty icon, and nothing else.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "default-src 'none'; style-src 'sha256-{}'; img-src data:; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'",
        BASE64_STANDARD.encode(Sha256::digest(STYLE))
    )
});

/// Reads one feature's part of the page.
pub type Section = Box<dyn Fn(Reader) -> BoxFuture<'static, Result<Part, ApiError>> + Send + Sync>;

/// What a section reads from. It must use only the calls that `view` permits.
#[derive(Clone)]
pub struct Reader {
    pub api: Routes,
    pub node: Arc<Node>,
    pub time: SystemTime,
}

/// What a section has read.
pub struct Part {
    tiles: Markup,
    body: Box<dyn Fn(View) -> BoxFuture<'static, Markup> + Send + Sync>,
}

impl Part {
    pub fn new(tiles: Markup, body: Markup) -> Self {
        Self::for_view(tiles, move |_| ready(body.clone()))
    }

    /// A part whose body depends on the [`View`].
    pub fn for_view<F>(tiles: Markup, body: impl Fn(View) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Markup> + Send + 'static,
    {
        Self { tiles, body: Box::new(move |view| body(view).boxed()) }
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
    last: Mutex<Option<Arc<Reading>>>,
}

struct Reading {
    finished: Instant,
    reader: Reader,
    parts: Vec<Part>,
}

impl Attached {
    async fn render(&self, view: View) -> Result<Markup, String> {
        let render = async {
            let Reading { reader, parts, .. } = &*self.read().await?;
            let bodies = join_all(parts.iter().map(|part| (part.body)(view))).await;
            Ok(layout::page(reader, parts.iter().map(|part| &part.tiles), &bodies, view))
        };
        let page = timeout(DEADLINE, render)
            .await
            .map_err(|_| format!("{} did not answer in time", crate::program()))?;
        page.map_err(|error: ApiError| error.to_string())
    }

    async fn read(&self) -> Result<Arc<Reading>, ApiError> {
        let mut last = self.last.lock().await;
        if let Some(reading) = last.as_ref().filter(|it| it.finished.elapsed() < FRESH) {
            return Ok(reading.clone());
        }
        let node = match &self.node {
            Some(node) => node.clone(),
            None => {
                let mut client = NodeServiceClient::new(self.api.clone());
                client
                    .get_node(GetNodeRequest {})
                    .await?
                    .into_inner()
                    .node
                    .unwrap_or_default()
                    .into()
            }
        };
        let reader = Reader { api: self.api.clone(), node, time: SystemTime::now() };
        let parts = try_join_all(self.sections.iter().map(|read| read(reader.clone()))).await?;
        Ok(last.insert(Arc::new(Reading { finished: Instant::now(), reader, parts })).clone())
    }
}

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Page(Arc<OnceLock<Attached>>);

impl Page {
    /// Until this is called, the page says that the daemon is starting. `api` has no access checks.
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
    State(page): State<Page>,
    Extension(client): Extension<HttpClient>,
    headers: HeaderMap,
    uri: Uri,
) -> Response {
    let Some(attached) = page.0.get() else {
        return respond(Err(format!("{} is starting", crate::program())));
    };
    match attached.access.admit_to_page(&client, &headers).await {
        Ok(()) => respond(attached.render(View::of(uri.query().unwrap_or_default())).await),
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

/// The user's choices, from the URL's query.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct View {
    pub connection: Option<Id>,
    pub paused: bool,
}

impl View {
    fn of(query: &str) -> Self {
        let mut parts = query.split('&');
        let id = parts.clone().find_map(|part| part.strip_prefix("connection=")?.parse().ok());
        Self { connection: id, paused: parts.any(|part| part == "paused") }
    }

    /// A relative link, so that it works behind a proxy's prefix.
    pub fn link(self) -> String {
        let connection = self.connection.map(|id| format!("connection={id}"));
        let parts = connection.into_iter().chain(self.paused.then(|| "paused".into()));
        format!("?{}", parts.collect::<Vec<_>>().join("&"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_survives_its_link_and_nothing_else_in_a_query_does() {
        let view = View { connection: Some(Id { run: 3, sequence: 17 }), paused: true };
        assert_eq!(View::of(&view.link()[1..]), view);
        assert_eq!(View::of("connection=<b>&unpaused&&="), View::default());
    }

    #[tokio::test]
    async fn a_daemon_that_is_starting_says_so() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let client = Extension(HttpClient::plain(&socket).unwrap());
        let response =
            serve(State(Page::default()), client, HeaderMap::new(), Uri::default()).await;
        assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        assert!(String::from_utf8_lossy(&body).contains("weftd is starting"));
    }
}
