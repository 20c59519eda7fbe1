use std::{fmt, ops::RangeInclusive, str::FromStr, time::Duration};

const DEPTHS: RangeInclusive<u32> = 1..=1024;

/// How many queries a port may have in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// Always this many.
    Fixed(u32),
    /// From 1 to [`Settings::max_depth`], adapted to the SA's response time.
    Auto,
}

impl fmt::Display for Depth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(depth) => depth.fmt(f),
            Self::Auto => f.pad("auto"),
        }
    }
}

/// `auto`, or a number from 1 to 1024.
impl FromStr for Depth {
    type Err = InvalidSetting;

    fn from_str(text: &str) -> Result<Self, InvalidSetting> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let depth = text.parse().ok().filter(|depth| DEPTHS.contains(depth));
        depth.map(Self::Fixed).ok_or(InvalidSetting::Depth)
    }
}

/// How a port queries the SA. Its values are always within their ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    depth: Depth,
    max_depth: u32,
    timeout: Duration,
    retries: u32,
}

/// A value is outside its setting's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidSetting {
    /// The depth.
    #[error("the depth must be auto, or from 1 to 1024")]
    Depth,
    /// The ceiling of an automatic depth.
    #[error("the maximum depth must be from 1 to 1024")]
    MaxDepth,
    /// The timeout.
    #[error("the timeout must be from 1ms to 60s")]
    Timeout,
    /// The number of retries.
    #[error("retries must be from 0 to 15")]
    Retries,
}

/// An automatic depth of up to 16, and ibacm's 2 s and 2 retries.
impl Default for Settings {
    fn default() -> Self {
        Self { depth: Depth::Auto, max_depth: 16, timeout: Duration::from_secs(2), retries: 2 }
    }
}

impl Settings {
    /// The most queries in flight.
    pub fn depth(&self) -> Depth {
        self.depth
    }

    /// The ceiling of [`Depth::Auto`]. It does not limit a fixed depth.
    pub fn max_depth(&self) -> u32 {
        self.max_depth
    }

    /// How long to wait for a reply before asking again.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// How many times to retry after a timeout.
    pub fn retries(&self) -> u32 {
        self.retries
    }

    /// Changes the depth: automatic, or 1 to 1024.
    pub fn with_depth(self, depth: Depth) -> Result<Self, InvalidSetting> {
        let valid = match depth {
            Depth::Fixed(depth) => DEPTHS.contains(&depth),
            Depth::Auto => true,
        };
        valid.then_some(Self { depth, ..self }).ok_or(InvalidSetting::Depth)
    }

    /// Changes the ceiling of [`Depth::Auto`]: 1 to 1024.
    pub fn with_max_depth(self, max_depth: u32) -> Result<Self, InvalidSetting> {
        let valid = DEPTHS.contains(&max_depth);
        valid.then_some(Self { max_depth, ..self }).ok_or(InvalidSetting::MaxDepth)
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
        let max_depth = |depth| settings.with_max_depth(depth).is_ok();
        assert_eq!([0, 1, 1024, 1025].map(max_depth), [false, true, true, false]);
        let timeout = |micros| settings.with_timeout(Duration::from_micros(micros)).is_ok();
        assert_eq!([999, 1000, 60_000_000, 60_000_001].map(timeout), [false, true, true, false]);
        let retries = |retries| settings.with_retries(retries).is_ok();
        assert_eq!([0, 15, 16].map(retries), [true, true, false]);
    }

    #[test]
    fn a_depth_is_read_as_it_is_printed() {
        for depth in [Depth::Auto, Depth::Fixed(1), Depth::Fixed(1024)] {
            assert_eq!(depth.to_string().parse(), Ok(depth));
        }
        for text in ["", "0", "1025", "-1", "automatic"] {
            assert_eq!(text.parse::<Depth>(), Err(InvalidSetting::Depth));
        }
    }
}
