//! Counters that start again each day, month or year, in UTC.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::EnumString,
    strum::Display,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Period {
    Day,
    Month,
    Year,
}

const DAY: u64 = 86_400;
/// How the name of a group's row ends.
pub const GROUP_PATTERN: &str = r"@\d{4}(-\d\d){0,2}$";

/// The number of the day that a moment falls in. A group can change only with it.
pub fn day(at: SystemTime) -> u64 {
    at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() / DAY
}

impl Period {
    /// The period that has a group of this name.
    pub fn of(group: &str) -> Option<Period> {
        let shape = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "0");
        [Period::Day, Period::Month, Period::Year].into_iter().find(|period| shape(&period.group(0)) == shape(group))
    }

    /// Such as "2030-01-31", "2030-01" or "2030".
    pub fn group(self, day: u64) -> String {
        let mut date = humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(day * DAY)).to_string();
        date.truncate(match self {
            Period::Day => 10,
            Period::Month => 7,
            Period::Year => 4,
        });
        date
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_ends_with_its_period() {
        let groups = |time| {
            [Period::Day, Period::Month, Period::Year]
                .map(|period| period.group(day(humantime::parse_rfc3339(time).unwrap())))
        };
        assert_eq!(groups("2027-12-31T23:59:59Z"), ["2027-12-31", "2027-12", "2027"]);
        assert_eq!(groups("2028-01-01T00:00:00Z"), ["2028-01-01", "2028-01", "2028"]);
    }
}
