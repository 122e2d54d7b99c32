use std::fmt;

/// A release of CUDA or of one of its libraries, such as 13.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The number before the point.
    pub major: u32,
    /// The number after it.
    pub minor: u32,
}

impl Version {
    /// The release `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    pub(crate) fn of_driver(number: u32) -> Self {
        Self::new(number / 1000, number % 1000 / 10)
    }

    pub(crate) fn of_library(number: usize) -> Self {
        Self::new((number / 10_000) as u32, (number % 10_000 / 100) as u32)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_packs_its_version_in_its_own_way() {
        assert_eq!(Version::of_driver(12_080).to_string(), "12.8");
        assert_eq!(Version::of_driver(13_000).to_string(), "13.0");
        assert_eq!(Version::of_library(120_901).to_string(), "12.9");
    }
}
