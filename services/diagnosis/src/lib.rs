//! Facts in, diagnoses out. Every conclusion that weft shows is drawn here, so no two can disagree.
//!
//! A rule names a cause only on evidence, and lists that evidence. Otherwise the answer is `unknown`,
//! with the causes that remain and the command that tells them apart. Nothing here does I/O or reads
//! a clock.

mod conclusion;
pub mod connection;
mod id;
pub mod job;
pub mod mesh;
pub mod outliers;
pub mod own;
pub mod path;
pub mod survey;

pub use self::{
    conclusion::{Conclusion, subject},
    id::Id,
};
