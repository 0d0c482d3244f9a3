//! Finds the user's key or login, and binds it as a secret.
//!
//! A refresh token works once, so whoever uses it signs everyone else out. It therefore stays in the
//! host's file, for the host's agent alone, and the proxy reads the access token there for every
//! request.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use belljar_policy::document::Secret;
use belljar_policy::{Layers, Policy, SecretSource, SecretSpec};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::definition::Login;
use super::home::Home;
use super::{Error, Recipe};
use crate::event::{Event, LoginSource};
use crate::host_info::HostInfo;
use crate::{Diagnostic, config, printable};

/// How long a run with no time limit is taken to last, with someone at its terminal and without.
const ATTENDED: Duration = Duration::from_hours(1);
const UNATTENDED: Duration = Duration::from_hours(24);

/// The policy's own checks, of the name and the hosts.
pub(super) fn check(login: &Login) -> Result<(), String> {
    if login.file.is_some() != login.field.is_some() {
        return Err(format!(
            "the login {} needs both `file` and `field`, or neither",
            login.name
        ));
    }
    spec(login, login.file.as_ref().map(|path| path.as_str().into())).map(drop)
}

fn spec(login: &Login, file: Option<PathBuf>) -> Result<SecretSpec, String> {
    let mut secret = Secret::default();
    (secret.file, secret.field) = (file, login.field.clone());
    secret.hosts.clone_from(&login.hosts);
    let mut layers = Layers::default();
    let secrets = &mut layers.flags.secrets;
    secrets.insert(login.name.clone(), secret.into());
    let (policy, _) = Policy::resolve(&layers).map_err(|error| error.to_string())?;
    let spec = policy.secrets.into_values().next();
    spec.ok_or_else(|| format!("the login {} binds nothing", login.name))
}

/// Binds the first login that the host has, and says which that is.
///
/// The others get no placeholder, since an agent would prefer a key that is not there to a login
/// that is. A secret of the same name in the user's policy stands as it is.
pub(super) fn bind(
    recipe: &Recipe,
    host: &HostInfo,
    home: &Home,
    policy: &mut Policy,
) -> Result<Option<usize>, Error> {
    let logins = recipe.definition.logins();
    for (number, login) in logins.iter().enumerate() {
        let users = policy.secrets.get(&login.name);
        if users.is_some_and(|users| !users.optional || is_on_host(users, host)) {
            return Ok(Some(number));
        }
        let file = login.file.as_ref().map(|path| home.on_host(path));
        let mut spec = spec(login, file).map_err(|problem| recipe.invalid(problem))?;
        if is_on_host(&spec, host) {
            spec.origin = recipe.origin();
            policy.secrets.insert(login.name.clone(), spec);
            return Ok(Some(number));
        }
    }
    if logins.is_empty() {
        return Ok(None);
    }
    let variables = logins.iter().filter(|login| login.file.is_none());
    let variables: Vec<_> = variables.map(|login| login.name.as_str()).collect();
    let export = (!variables.is_empty()).then(|| format!("export {}", variables.join(" or ")));
    let sign_in = recipe.definition.sign_in.clone();
    let ways: Vec<_> = sign_in.into_iter().chain(export).collect();
    Err(Error::NoLogin {
        name: recipe.name.clone(),
        advice: match ways.is_empty() {
            true => "Sign in on the host first".into(),
            false => format!("To sign in, {}", printable(ways.join(", or "))),
        },
    })
}

pub(super) fn is_on_host(spec: &SecretSpec, host: &HostInfo) -> bool {
    match (&spec.source, &spec.field) {
        (SecretSource::Variable(name), _) => {
            host.var(name).is_some_and(|value| !value.trim().is_empty())
        }
        (SecretSource::File(_), Some(field)) => document(spec)
            .is_some_and(|json| text_at(&json, field).is_some_and(|value| !value.is_empty())),
        (SecretSource::File(path), None) => path.exists(),
        _ => true,
    }
}

/// The JSON in the secret's file, if that is where it comes from.
pub(super) fn document(spec: &SecretSpec) -> Option<Value> {
    match &spec.source {
        SecretSource::File(path) => read(path),
        _ => None,
    }
}

pub(super) fn read(path: &Path) -> Option<Value> {
    let text = config::read_if_present(path).ok()??;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()
}

pub(super) fn text_at<'a>(json: &'a Value, pointer: &str) -> Option<&'a str> {
    json.pointer(pointer)?.as_str()
}

/// The login's file, and how long its access token has left, where that is known.
fn lifetime<'a>(login: &Login, policy: &'a Policy) -> Option<(&'a Path, SignedDuration)> {
    let spec = policy.secrets.get(&login.name)?;
    let SecretSource::File(path) = &spec.source else {
        return None;
    };
    let end = expiry(login, &document(spec)?, spec.field.as_deref()?)?;
    Some((path, end.duration_since(Timestamp::now())))
}

pub(super) fn expiry(login: &Login, json: &Value, field: &str) -> Option<Timestamp> {
    /// As seconds this is in the year 5138, and as milliseconds in 1973.
    const LEAST_MILLISECONDS: i64 = 100_000_000_000;
    let time = match &login.expires {
        Some(pointer) => json.pointer(pointer)?.clone(),
        None => {
            let claims = text_at(json, field)?.split('.').nth(1)?;
            let claims = BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?;
            let claims: Value = serde_json::from_slice(&claims).ok()?;
            claims.get("exp")?.clone()
        }
    };
    match time.as_i64() {
        Some(number @ LEAST_MILLISECONDS..) => Timestamp::from_millisecond(number).ok(),
        Some(number) => Timestamp::from_second(number).ok(),
        None => time.as_str()?.parse().ok(),
    }
}

/// Returns the error for a login whose access token has expired.
pub(super) fn expired(recipe: &Recipe, login: &Login, policy: &Policy) -> Option<Error> {
    let (file, left) = lifetime(login, policy).filter(|(_, left)| left.is_negative())?;
    Some(Error::Expired {
        file: file.into(),
        ago: rough_duration(left.unsigned_abs()),
        advice: remedies(recipe),
    })
}

/// Returns the events that say which login is used, and whether it will last for the run.
pub(super) fn events(
    recipe: &Recipe,
    login: &Login,
    policy: &Policy,
    host: &HostInfo,
) -> Vec<Event> {
    let source = match policy.secrets.get(&login.name).map(|spec| &spec.source) {
        Some(SecretSource::File(path)) => LoginSource::File(path.clone()),
        _ => LoginSource::Secret(login.name.clone()),
    };
    let mut events = vec![Event::LoginChosen {
        agent: recipe.name.clone(),
        source,
    }];
    let run_time = match policy.resources.timeout {
        Some(limit) => limit.duration(),
        None if host.is_attended => ATTENDED,
        None => UNATTENDED,
    };
    if let Some(error) = expired(recipe, login, policy) {
        events.push(Event::LoginExpired(error.report()));
    } else if let Some((_, left)) = lifetime(login, policy)
        && left.unsigned_abs() < run_time
    {
        events.push(Event::LoginExpiresSoon {
            remaining: left.unsigned_abs(),
            advice: remedies(recipe),
        });
    }
    events
}

fn remedies(recipe: &Recipe) -> String {
    let definition = &recipe.definition;
    let renew = definition.sign_in.as_deref();
    let mut text = format!("To renew it, {}", renew.unwrap_or("sign in on the host"));
    if let Some(way) = &definition.long_lived {
        text += &format!(". For a long run, {way}");
    }
    printable(text)
}

/// Formats `time` in whole minutes, hours or days, as in `3 h`.
pub fn rough_duration(time: Duration) -> String {
    match time.as_secs() / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} h", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    }
}
