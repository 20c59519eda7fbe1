//! Runs the system's resolver, which can block indefinitely, on other threads.

use std::{
    collections::HashMap,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use super::lock;

/// Limit (ibacm): Concurrent name lookups.
/// Past it: Further lookups wait.
const MAX_THREADS: usize = 16;
/// glibc's default for one silent name server.
///
/// Limit (ibacm): Duration of a name lookup.
/// Past it: The request fails.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough that the ranks of a job share one lookup.
const ANSWER_AGE: Duration = Duration::from_secs(30);
const FAILURE_AGE: Duration = Duration::from_secs(5);
/// Limit (ibacm): Cached names.
/// Past it: Names are looked up again.
const MAX_NAMES: usize = 65_536;

type Answer = Result<Arc<[IpAddr]>, String>;

pub(super) struct Resolver {
    /// Cached answers, each with its expiry time.
    answers: Mutex<HashMap<String, (Instant, Answer)>>,
    threads: Arc<Semaphore>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self { answers: Mutex::default(), threads: Arc::new(Semaphore::new(MAX_THREADS)) }
    }
}

impl Resolver {
    pub(super) async fn addresses(&self, name: &str) -> Answer {
        if let Some(answer) = self.cached(name) {
            return answer;
        }
        let answer = timeout(TIMEOUT, self.look_up(name)).await;
        answer.unwrap_or_else(|_| Err("the system's resolver did not answer".into()))
    }

    async fn look_up(&self, name: &str) -> Answer {
        let permit = self.threads.clone().acquire_owned().await;
        if let Some(answer) = self.cached(name) {
            return answer;
        }
        let (sender, found) = oneshot::channel();
        let host = name.to_owned();
        // Not a blocking thread of the runtime, which would wait for it at shutdown.
        let thread = thread::Builder::new().name("weft-names".into()).spawn(move || {
            let _ = sender.send(((host, 0).to_socket_addrs(), permit));
        });
        thread.map_err(|error| format!("the system's resolver cannot be run: {error}"))?;
        let (found, _permit) = found.await.map_err(|_| "the system's resolver failed")?;
        let (answer, age) = match found {
            Ok(found) => (Ok(found.map(|address| address.ip()).collect()), ANSWER_AGE),
            Err(error) => (Err(format!("the system's resolver says: {error}")), FAILURE_AGE),
        };
        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_NAMES {
            answers.clear();
        }
        answers.insert(name.into(), (Instant::now() + age, answer.clone()));
        answer
    }

    fn cached(&self, name: &str) -> Option<Answer> {
        let answers = lock(&self.answers);
        let (_, answer) = answers.get(name).filter(|(expiry, _)| Instant::now() < *expiry)?;
        Some(answer.clone())
    }
}
