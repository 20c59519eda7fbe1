//! A progress bar on standard error.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output;

const TEMPLATE: &str = "{msg} [{wide_bar}] {pos}/{len}, {elapsed}";
/// Redraws the elapsed time while there is no progress.
const TICK: Duration = Duration::from_millis(500);

/// Shows only on a terminal, and not while output is captured. It is cleared when dropped.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn new(activity: &'static str) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = if output::is_captured() { ProgressBar::hidden() } else { ProgressBar::new(0) };
        let bar = bar.with_style(style.progress_chars("=> "));
        Self(bar.with_message(activity).with_finish(ProgressFinish::AndClear))
    }

    /// Hides the bar while `print` runs.
    pub(crate) fn suspend(&self, print: impl FnOnce()) {
        self.0.suspend(print);
    }

    pub(crate) fn set(&self, done: usize, total: u32) {
        let is_first = self.0.length() == Some(0);
        self.0.update(|state| {
            state.set_len(total.into());
            state.set_pos(done as u64);
        });
        if is_first && !self.0.is_hidden() {
            self.0.enable_steady_tick(TICK);
        }
    }
}
