//! Turns a `HEALTHCHECK` into the `Healthcheck` object of an image's configuration.

use jiff::SignedDuration;
use serde_json::{Map, Value, json};

use super::Program;
use super::flags::Flags;

/// Each flag that is a duration, and its field.
const DURATIONS: [(&str, &str); 4] = [
    ("interval", "Interval"),
    ("timeout", "Timeout"),
    ("start-period", "StartPeriod"),
    ("start-interval", "StartInterval"),
];

/// Returns the object for `HEALTHCHECK CMD program`, or without a program for `HEALTHCHECK NONE`.
pub(super) fn settings(flags: &mut Flags, program: Option<Program>) -> Result<Value, String> {
    let test = match program {
        None => vec!["NONE".into()],
        Some(Program::Script(script)) => vec!["CMD-SHELL".into(), script],
        Some(Program::Argv(argv)) => [vec!["CMD".into()], argv].concat(),
    };
    let mut fields = Map::from_iter([("Test".into(), json!(test))]);
    let mut value_of = |flag| Ok::<_, String>(flags.value(flag)?.map(|it| it.replace('"', "")));
    for (flag, field) in DURATIONS {
        if let Some(text) = value_of(flag)? {
            let nanoseconds = parse_duration(&text);
            let invalid = || format!("HEALTHCHECK --{flag} must be a duration, such as 30s");
            fields.insert(field.into(), nanoseconds.ok_or_else(invalid)?.into());
        }
    }
    if let Some(text) = value_of("retries")? {
        let retries = text.parse::<u32>();
        let retries = retries.map_err(|_| "HEALTHCHECK --retries must be a number")?;
        fields.insert("Retries".into(), retries.into());
    }
    // Zero selects the default, and Docker leaves it out.
    fields.retain(|_, value| *value != 0);
    Ok(fields.into())
}

/// Parses a duration such as `1m30s`, to nanoseconds.
fn parse_duration(text: &str) -> Option<u64> {
    if text == "0" {
        return Some(0);
    }
    let duration: SignedDuration = text.parse().ok()?;
    duration.as_nanos().try_into().ok()
}
