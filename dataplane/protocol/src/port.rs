use std::{fmt, str::FromStr};

/// One port of an RDMA device, written `DEVICE:N`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number on the device, from 1.
    pub number: u8,
}

/// The text is not of the form `DEVICE:N`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a port is written DEVICE:N, such as mlx5_0:1")]
#[non_exhaustive]
pub struct InvalidPortName;

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

impl FromStr for PortName {
    type Err = InvalidPortName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        /// The kernel's `IB_DEVICE_NAME_MAX`, less the terminator.
        const MAX_DEVICE_NAME: usize = 63;

        let (device, number) = text.trim().rsplit_once(':').ok_or(InvalidPortName)?;
        let plain = device.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/');
        match number.parse() {
            Ok(number @ 1..) if plain && (1..=MAX_DEVICE_NAME).contains(&device.len()) => {
                Ok(Self { device: device.to_owned(), number })
            }
            _ => Err(InvalidPortName),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_prints() {
        let port: PortName = " mlx5_0:2 ".parse().unwrap();
        assert_eq!((port.device.as_str(), port.number), ("mlx5_0", 2));
        assert_eq!(port.to_string(), "mlx5_0:2");
    }

    #[test]
    fn refuses_other_forms() {
        for text in ["", "mlx5_0", ":1", "mlx5_0:0", "mlx5_0:256", "a b:1", "../x:1"] {
            assert_eq!(text.parse::<PortName>(), Err(InvalidPortName), "{text}");
        }
    }
}
