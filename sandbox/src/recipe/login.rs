//! Finds the user's key or login for a coding agent on the host, and adds it to the policy as a
//! secret. The guest gets only a placeholder, a fake value that the proxy replaces with the secret.
//!
//! A login file has an access token and a refresh token. A refresh token works once, so a guest
//! that used it would sign the host out. It therefore stays in the host's file, for the host's
//! coding agent alone. The proxy reads the access token from that file for every request.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use belljar_policy::document::Secret;
use belljar_policy::{Layers, Policy, SecretSource, SecretSpec};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tracing::debug;

use super::definition::Login;
use super::home::Home;
use super::{Error, Recipe};
use crate::event::{Event, LoginSource};
use crate::host_info::HostInfo;
use crate::{Diagnostic, config, printable};

/// The assumed length of a run without a timeout, with and without a user at its terminal.
const ATTENDED_RUN_TIME: Duration = Duration::from_hours(1);
const UNATTENDED_RUN_TIME: Duration = Duration::from_hours(24);

/// Fails if `login` cannot become a valid secret.
pub(super) fn check(login: &Login) -> Result<(), String> {
    if login.file.is_some() != login.field.is_some() {
        return Err(format!(
            "the login {} needs both `file` and `field`, or neither",
            login.name
        ));
    }
    secret_spec(login, login.file.as_ref().map(|path| path.as_str().into())).map(drop)
}

/// Returns the secret for `login`. Resolving it as a policy checks its name and its hosts.
fn secret_spec(login: &Login, file: Option<PathBuf>) -> Result<SecretSpec, String> {
    let mut secret = Secret::default();
    secret.file = file;
    secret.field.clone_from(&login.field);
    secret.hosts.clone_from(&login.hosts);
    let mut layers = Layers::default();
    let secrets = &mut layers.flags.secrets;
    secrets.insert(login.name.clone(), secret.into());
    let (policy, _) = Policy::resolve(&layers).map_err(|error| error.to_string())?;
    let spec = policy.secrets.into_values().next();
    spec.ok_or_else(|| format!("the login {} binds nothing", login.name))
}

/// Adds the first of the recipe's logins that the host has to `policy`, and returns its index.
/// Returns `None` if the recipe lists no login, and fails if the host has none of those listed.
///
/// The other logins get no placeholder, because a coding agent would prefer the placeholder of a
/// key that the user lacks to a login that works. A secret of the same name in the user's policy is
/// used unchanged.
pub(super) fn bind_first_available(
    recipe: &Recipe,
    host: &HostInfo,
    home: &Home,
    policy: &mut Policy,
) -> Result<Option<usize>, Error> {
    let logins = recipe.definition.logins();
    for (index, login) in logins.iter().enumerate() {
        let user_secret = policy.secrets.get(&login.name);
        if user_secret
            .is_some_and(|user_secret| !user_secret.optional || is_on_host(user_secret, host))
        {
            debug!(secret = login.name, index, "chose a login");
            return Ok(Some(index));
        }
        let file = login.file.as_ref().map(|path| home.host_path(path));
        let mut spec = secret_spec(login, file).map_err(|problem| recipe.invalid(problem))?;
        if is_on_host(&spec, host) {
            spec.origin = recipe.origin();
            policy.secrets.insert(login.name.clone(), spec);
            debug!(secret = login.name, index, "chose a login");
            return Ok(Some(index));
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
        advice: if ways.is_empty() {
            "Sign in on the host first".into()
        } else {
            format!("To sign in, {}", printable(ways.join(", or ")))
        },
    })
}

/// Whether the host has a value for the secret. A command is assumed to give one.
pub(super) fn is_on_host(spec: &SecretSpec, host: &HostInfo) -> bool {
    match (&spec.source, &spec.field) {
        (SecretSource::Variable(name), _) => {
            host.var(name).is_some_and(|value| !value.trim().is_empty())
        }
        (SecretSource::File(_), Some(field)) => read_secret_json(spec)
            .is_some_and(|json| text_at(&json, field).is_some_and(|value| !value.is_empty())),
        (SecretSource::File(path), None) => path.exists(),
        _ => true,
    }
}

/// Returns the JSON in the secret's file, if the secret comes from a file.
pub(super) fn read_secret_json(spec: &SecretSpec) -> Option<Value> {
    match &spec.source {
        SecretSource::File(path) => read_json(path),
        _ => None,
    }
}

/// Reads a login file. Returns `None` if it is missing, unreadable or not JSON.
pub(super) fn read_json(path: &Path) -> Option<Value> {
    let text = match config::read_if_present(path) {
        Ok(text) => text?,
        Err(error) => {
            debug!(code = error.code(), ?path, "cannot read a login file");
            return None;
        }
    };
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .inspect_err(|_| debug!(?path, "a login file is not JSON"))
        .ok()
}

/// Returns the string at the JSON pointer `pointer`.
pub(super) fn text_at<'a>(json: &'a Value, pointer: &str) -> Option<&'a str> {
    json.pointer(pointer)?.as_str()
}

/// Returns the login's file and the time until its access token expires, if that is known.
fn time_left<'a>(login: &Login, policy: &'a Policy) -> Option<(&'a Path, SignedDuration)> {
    let spec = policy.secrets.get(&login.name)?;
    let SecretSource::File(path) = &spec.source else {
        return None;
    };
    let end = expiry(login, &read_secret_json(spec)?, spec.field.as_deref()?)?;
    Some((path, end.duration_since(Timestamp::now())))
}

/// Returns when the access token expires: the time at the login's `expires`, or else the `exp`
/// claim of the JWT at `field`. Returns `None` if neither can be parsed.
pub(super) fn expiry(login: &Login, json: &Value, field: &str) -> Option<Timestamp> {
    /// A number from here up is taken as milliseconds, and a smaller one as seconds. As seconds
    /// this is in the year 5138, and as milliseconds in 1973.
    const MIN_MILLISECONDS: i64 = 100_000_000_000;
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
        Some(number @ MIN_MILLISECONDS..) => Timestamp::from_millisecond(number).ok(),
        Some(number) => Timestamp::from_second(number).ok(),
        None => time.as_str()?.parse().ok(),
    }
}

/// Returns an error if the login's access token has expired. Returns `None` if the token is still
/// valid, or its expiry is unknown.
pub(super) fn expiry_error(recipe: &Recipe, login: &Login, policy: &Policy) -> Option<Error> {
    let (file, left) = time_left(login, policy).filter(|(_, left)| left.is_negative())?;
    Some(Error::Expired {
        file: file.into(),
        ago: rough_duration(left.unsigned_abs()),
        advice: renewal_advice(recipe),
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
        None if host.is_attended => ATTENDED_RUN_TIME,
        None => UNATTENDED_RUN_TIME,
    };
    if let Some(error) = expiry_error(recipe, login, policy) {
        events.push(Event::LoginExpired(error.report()));
    } else if let Some((_, left)) = time_left(login, policy)
        && left.unsigned_abs() < run_time
    {
        events.push(Event::LoginExpiresSoon {
            remaining: left.unsigned_abs(),
            advice: renewal_advice(recipe),
        });
    }
    events
}

/// Returns the recipe's advice on how to renew its login.
fn renewal_advice(recipe: &Recipe) -> String {
    let definition = &recipe.definition;
    let renew = definition.sign_in.as_deref();
    let mut text = format!("To renew it, {}", renew.unwrap_or("sign in on the host"));
    if let Some(way) = &definition.long_lived {
        text += &format!(". For a long run, {way}");
    }
    printable(text)
}

/// Formats `time` in whole minutes, hours or days, as in `3 h`. Minutes are used below two hours,
/// and hours below two days.
pub fn rough_duration(time: Duration) -> String {
    match time.as_secs() / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} h", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    }
}
