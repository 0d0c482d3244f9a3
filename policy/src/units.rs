//! Sizes and lengths of time, as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::ValueError;
use crate::syntax::text_value;

/// A number of bytes. Every unit is binary: `2g`, `2GB` and `2 GiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

impl Size {
    /// That many bytes.
    pub const fn from_bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let refuse = |reason| Err(ValueError::new(text, "a size", reason));
        let trimmed = text.trim();
        match parse_size::Config::new().with_binary().parse_size(trimmed) {
            Ok(0) => refuse("it must be above zero"),
            // Whoever writes `512` means megabytes or gigabytes, and we cannot know which.
            Ok(bytes) if bytes < 1 << 20 && trimmed.ends_with(|c: char| c.is_ascii_digit()) => {
                refuse("add a unit, as in 512M or 2G")
            }
            Ok(bytes) if bytes <= 1 << 50 => Ok(Self(bytes)),
            Ok(_) | Err(parse_size::Error::PosOverflow) => refuse("the most is 1024T"),
            Err(_) => refuse("write a number and a unit, as in 512M or 2G"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(40, "T"), (30, "G"), (20, "M"), (10, "K")]
            .into_iter()
            .find(|&(shift, _)| self.0.trailing_zeros() >= shift)
            .unwrap_or((0, "B"));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

text_value!(Size, { "type": "string", "examples": ["512M", "2G"] });

/// A length of time, such as `90s`, `8h` or `1h 30m`. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(Duration);

impl Span {
    /// Far from where adding to a clock overflows.
    const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);

    /// The length of time.
    pub const fn duration(self) -> Duration {
        self.0
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.clamp(Duration::from_nanos(1), Self::LONGEST))
    }
}

impl FromStr for Span {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let refuse = |reason| Err(ValueError::new(text, "a length of time", reason));
        // Lower case also keeps `30M` from meaning months.
        let mut spelling = text.trim().to_lowercase();
        if spelling.chars().all(|c| c.is_ascii_digit() || c == '.') {
            spelling.push('s');
        }
        match humantime::parse_duration(&spelling) {
            Ok(Duration::ZERO) => refuse("it must be above zero; leave it out for no limit"),
            Ok(duration) if duration <= Self::LONGEST => Ok(Self(duration)),
            Ok(_) => refuse("the most is 10 years"),
            Err(_) => refuse("write a number and a unit, as in 90s, 30m or 8h"),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

text_value!(Span, { "type": "string", "examples": ["30m", "8h"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_mean_the_same_however_they_are_typed() {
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
    fn unusable_sizes_are_refused() {
        for text in [
            "", "G", "0", "0G", "-1G", "512", "2X", "2G2", "9999999T", "1e30",
        ] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn spans_mean_the_same_however_they_are_typed() {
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
    fn unusable_spans_are_refused() {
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
