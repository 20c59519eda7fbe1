//! How a listener binds its port, and which requests it admits.

mod admission;
mod bind;
mod rules;

pub use admission::{Admission, Outcome, RequestCounters, Verdict};
pub use bind::{BindFailure, Bound, bind_all};
pub use rules::{InvalidRules, Policy, Rules, check_reason};
