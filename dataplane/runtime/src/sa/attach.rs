//! Opens and closes a port's link.

use tokio::sync::mpsc;

use super::{
    Port,
    link::{Arrival, Attachment, Link},
    lock,
};

impl Port {
    /// Records what the port looks like now. If it is fit for use and has no link, opens one.
    pub(super) fn attach(
        &self,
        attachment: Attachment,
        mut problem: Option<String>,
        open: impl FnOnce(mpsc::Sender<Arrival>) -> Result<Box<dyn Link>, String>,
    ) {
        if problem.is_none() && lock(&self.0.link).as_ref().is_none_or(|link| link.is_broken()) {
            self.close_link();
            match open(self.0.arrivals.clone()) {
                Ok(link) => *lock(&self.0.link) = Some(link),
                Err(error) => problem = Some(error),
            }
        }
        self.update(|state| {
            state.set_attachment(attachment);
            state.problem = problem;
        });
        self.0.wake.notify_one();
    }

    /// Closes the port, until it is attached again.
    pub(super) fn detach(&self, problem: &str) {
        self.update(|state| state.problem = Some(problem.into()));
        self.close_link();
    }

    pub(super) fn stop(&self) {
        self.update(|state| state.stopped = true);
        self.detach("the SA engine has stopped");
    }

    fn close_link(&self) {
        // Closing waits for the link's thread, which may be waiting for the driver: hold no lock.
        let link = lock(&self.0.link).take();
        drop(link);
    }
}
