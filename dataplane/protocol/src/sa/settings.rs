use std::{fmt, time::Duration};

/// How many queries a port may have in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// Always this many.
    Fixed(u32),
}

impl fmt::Display for Depth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Fixed(depth) = self;
        depth.fmt(f)
    }
}

/// How a port queries the SA. Its values are always within their ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    depth: Depth,
    timeout: Duration,
    retries: u32,
}

/// A value is outside its setting's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidSetting {
    /// The depth.
    #[error("the depth must be from 1 to 1024")]
    Depth,
    /// The timeout.
    #[error("the timeout must be from 1ms to 60s")]
    Timeout,
    /// The number of retries.
    #[error("retries must be from 0 to 15")]
    Retries,
}

/// ibacm's defaults: depth 1, 2 s and 2 retries.
impl Default for Settings {
    fn default() -> Self {
        Self { depth: Depth::Fixed(1), timeout: Duration::from_secs(2), retries: 2 }
    }
}

impl Settings {
    /// The most queries in flight.
    pub fn depth(&self) -> Depth {
        self.depth
    }

    /// How long to wait for a reply before asking again.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// How many times to ask again after silence.
    pub fn retries(&self) -> u32 {
        self.retries
    }

    /// Changes the depth: 1 to 1024.
    pub fn with_depth(self, depth: Depth) -> Result<Self, InvalidSetting> {
        let valid = matches!(depth, Depth::Fixed(1..=1024));
        valid.then_some(Self { depth, ..self }).ok_or(InvalidSetting::Depth)
    }

    /// Changes the timeout: 1 ms to 60 s.
    pub fn with_timeout(self, timeout: Duration) -> Result<Self, InvalidSetting> {
        let valid = (Duration::from_millis(1)..=Duration::from_secs(60)).contains(&timeout);
        valid.then_some(Self { timeout, ..self }).ok_or(InvalidSetting::Timeout)
    }

    /// Changes the number of retries: 0 to 15.
    pub fn with_retries(self, retries: u32) -> Result<Self, InvalidSetting> {
        (retries <= 15).then_some(Self { retries, ..self }).ok_or(InvalidSetting::Retries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_ends_where_its_error_says() {
        let settings = Settings::default();
        let depth = |depth| settings.with_depth(Depth::Fixed(depth)).is_ok();
        assert_eq!([0, 1, 1024, 1025].map(depth), [false, true, true, false]);
        let timeout = |micros| settings.with_timeout(Duration::from_micros(micros)).is_ok();
        assert_eq!([999, 1000, 60_000_000, 60_000_001].map(timeout), [false, true, true, false]);
        let retries = |retries| settings.with_retries(retries).is_ok();
        assert_eq!([0, 15, 16].map(retries), [true, true, false]);
    }
}
