//! What a daemon says of a connection.

use tonic::Status;
use weft_proto::v1::*;

use super::{Api, error_metadata};

impl Api {
    pub(crate) async fn explain(&self, id: &str) -> Result<ExplainConnectionResponse, Status> {
        let request = ExplainConnectionRequest { id: id.into() };
        Ok(self.connections().explain_connection(request).await?.into_inner())
    }

    /// Requires that a connection failed in the stage `label`, with this verdict and a next step.
    pub(crate) async fn assert_explains(&self, id: &str, title: &str, label: &str) -> Explanation {
        let explained = self.explain(id).await.unwrap();
        let (verdict, last) =
            (explained.verdict.clone().unwrap(), explained.stages.last().unwrap());
        assert_eq!(
            (verdict.title.as_str(), last.label.as_str(), last.outcome()),
            (title, label, StageOutcome::Failed),
            "{explained:#?}"
        );
        assert!(!verdict.next_step.is_empty(), "{verdict:?}");
        verdict
    }
}

/// The id of the attempt that a failed connect made.
pub(crate) fn attempt_id(failure: &Status) -> String {
    error_metadata(failure, "connection_id").unwrap_or_else(|| panic!("{failure:?}"))
}
