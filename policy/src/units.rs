//! Parses and displays sizes and durations, such as `2G` and `90s`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::ValueError;
use crate::syntax::impl_string_serde;

/// A number of bytes. Every unit is binary: `2g`, `2GB` and `2 GiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

impl Size {
    /// Creates a size from a number of bytes.
    pub const fn from_bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// Returns the size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| Err(ValueError::new(text, "a size", reason));
        let trimmed = text.trim();
        match parse_size::Config::new().with_binary().parse_size(trimmed) {
            Ok(0) => invalid("it must be above zero"),
            // A small number without a unit, such as `512`, could mean megabytes or gigabytes.
            Ok(bytes) if bytes < 1 << 20 && trimmed.ends_with(|c: char| c.is_ascii_digit()) => {
                invalid("add a unit, as in 512M or 2G")
            }
            Ok(bytes) if bytes <= 1 << 50 => Ok(Self(bytes)),
            Ok(_) | Err(parse_size::Error::PosOverflow) => invalid("the maximum is 1024T"),
            Err(_) => invalid("write a number and a unit, as in 512M or 2G"),
        }
    }
}

/// Displays the size in the largest unit that divides it exactly.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(40, "T"), (30, "G"), (20, "M"), (10, "K")]
            .into_iter()
            .find(|&(shift, _)| self.0.trailing_zeros() >= shift)
            .unwrap_or((0, "B"));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

impl_string_serde!(Size, { "type": "string", "examples": ["512M", "2G"] });

/// A duration, such as `90s`, `8h` or `1h 30m`. A number without a unit means seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(Duration);

impl Span {
    /// About ten years, which can be added to a clock reading without overflow.
    const MAX: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);

    /// Returns the span as a [`Duration`].
    pub const fn duration(self) -> Duration {
        self.0
    }
}

/// Clamps the duration to the range that parsing accepts: above zero, and at most ten years.
impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.clamp(Duration::from_nanos(1), Self::MAX))
    }
}

impl FromStr for Span {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| Err(ValueError::new(text, "a length of time", reason));
        // Lower-casing also stops `30M` from meaning 30 months.
        let mut normalized = text.trim().to_lowercase();
        if normalized.chars().all(|c| c.is_ascii_digit() || c == '.') {
            normalized.push('s');
        }
        match humantime::parse_duration(&normalized) {
            Ok(Duration::ZERO) => invalid("it must be above zero; leave it out for no limit"),
            Ok(duration) if duration <= Self::MAX => Ok(Self(duration)),
            Ok(_) => invalid("the maximum is 10 years"),
            Err(_) => invalid("write a number and a unit, as in 90s, 30m or 8h"),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl_string_serde!(Span, { "type": "string", "examples": ["30m", "8h"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_spellings() {
        for text in [
            "2g",
            "2G",
            "2GB",
            "2gb",
            "2 GiB",
            " 2048M ",
            "2.0G",
            "2147483648",
        ] {
            assert_eq!(text.parse(), Ok(Size(2 << 30)), "{text}");
        }
        assert_eq!("1.5G".parse::<Size>().unwrap().to_string(), "1536M");
    }

    #[test]
    fn invalid_sizes() {
        for text in [
            "", "G", "0", "0G", "-1G", "512", "2X", "2G2", "9999999T", "1e30",
        ] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn span_spellings() {
        for text in [
            "90m",
            "90M",
            "1h30m",
            "1h 30min",
            "1.5h",
            "5400",
            " 90 minutes ",
        ] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(5400))), "{text}");
        }
    }

    #[test]
    fn invalid_spans() {
        for text in [
            "",
            "h",
            "0",
            "0s",
            "-1h",
            "8x",
            "11years",
            "99999999999999999999s",
        ] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
