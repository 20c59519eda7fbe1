use std::{fmt, str::FromStr};

/// Names a request, and the connection that it becomes. Written `RUN-SEQUENCE`; later ids are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    /// Which start of the process made it.
    pub run: u32,
    /// Its sequence number within that run, from 1.
    pub sequence: u64,
}

/// The text is not of the form `RUN-SEQUENCE`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an id is two numbers and a dash, such as 3-17")]
#[non_exhaustive]
pub struct InvalidId;

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.run, self.sequence)
    }
}

impl FromStr for Id {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (run, sequence) = text.trim().split_once('-').ok_or(InvalidId)?;
        Ok(Self {
            run: run.parse().map_err(|_| InvalidId)?,
            sequence: sequence.parse().map_err(|_| InvalidId)?,
        })
    }
}

/// A queue pair's 24-bit number. It prints in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpNumber(pub u32);

impl fmt::Display for QpNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_what_it_prints_and_orders_by_age() {
        let id = Id { run: 3, sequence: 17 };
        assert_eq!(id.to_string().parse(), Ok(id));
        assert!(id > Id { run: 3, sequence: 9 } && id < Id { run: 4, sequence: 1 });
        for text in ["", "17", "3-", "-17", "3-17-1", "a-b"] {
            assert_eq!(text.parse::<Id>(), Err(InvalidId), "{text}");
        }
    }
}
