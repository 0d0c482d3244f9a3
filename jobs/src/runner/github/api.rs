//! GitHub's REST API: signing in, rate limits, passing faults and pages.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode};

use super::login;
use super::settings::{Login, Settings};
use crate::job::pipe::one_line;
use crate::runner::metrics;
use crate::runner::pool::Pool;
use crate::runner::{Error, Result};

const VERSION: &str = "2022-11-28";
const MOST_PAGES: usize = 200;
/// How often a request that changes nothing twice is repeated after a fault.
const REPEATS: u32 = 3;
/// An App's token is renewed this long before it expires.
const TOKEN_MARGIN: SignedDuration = SignedDuration::from_mins(5);
/// What GitHub asks for when a rate limit names no time.
const USUAL_WAIT: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(60 * 60);

pub(super) struct Api {
    pool: Arc<Pool>,
    client: ureq::Agent,
    base: String,
    target: String,
    login: Login,
    token: Mutex<Option<Token>>,
    /// When the next request may be sent. GitHub asks for one at a time, so its sender holds this.
    turn: Arc<Mutex<Instant>>,
}

#[derive(Deserialize)]
struct Token {
    token: String,
    expires_at: Timestamp,
}

impl Api {
    pub fn new(pool: Arc<Pool>, settings: &Settings) -> Self {
        Self {
            pool,
            client: settings.api.client(),
            base: format!("{}/", settings.api.0.as_str().trim_end_matches('/')),
            target: settings.target.clone(),
            login: settings.login.clone(),
            token: Mutex::default(),
            turn: Arc::new(Mutex::new(Instant::now())),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let call = Call::new(Method::GET, path);
        call.read(&self.call(&call).await?)
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let call = Call {
            body: body.to_string(),
            ..Call::new(Method::POST, path)
        };
        call.read(&self.call(&call).await?)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.call(&Call::new(Method::DELETE, path)).await.map(drop)
    }

    /// Every page of a list.
    pub async fn pages<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let (mut pages, mut next) = (Vec::new(), Some(format!("{path}?per_page=100")));
        while let Some(path) = next.filter(|_| pages.len() < MOST_PAGES) {
            let call = Call::new(Method::GET, &path);
            let response = self.call(&call).await?;
            pages.push(call.read(&response)?);
            // The token goes to no other server.
            let inside = |url: &str| Some(url.strip_prefix(&self.base)?.to_owned());
            let outside = || call.unreachable("its next page is not under `api`");
            let link = next_page(response.headers());
            next = link
                .map(|url| inside(url).ok_or_else(outside))
                .transpose()?;
        }
        Ok(pages)
    }

    async fn call(&self, call: &Call) -> Result<Response<Vec<u8>>> {
        match self.send(call, &self.token().await?).await {
            // A token can be revoked, or expire early by GitHub's clock.
            Err(error) if error.status() == Some(401) => {
                self.token.lock().await.take();
                self.send(call, &self.token().await?).await
            }
            sent => sent,
        }
    }

    /// A file is read each time, so that its token can be replaced.
    async fn token(&self) -> Result<String> {
        let (id, key_file, installation) = match &self.login {
            Login::Variable(name) => return login::token_from_variable(name),
            Login::File(path) => return login::token_from_file(path),
            Login::App {
                id,
                key_file,
                installation,
            } => (*id, key_file, *installation),
        };
        let mut held = self.token.lock().await;
        let is_fresh = |held: &&Token| held.expires_at > Timestamp::now() + TOKEN_MARGIN;
        if let Some(held) = held.as_ref().filter(is_fresh) {
            return Ok(held.token.clone());
        }
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        let claim = login::app_claim(id, key_file)?;
        let installation = match installation {
            Some(id) => id,
            None => {
                let call = Call::new(Method::GET, &format!("{}/installation", self.target));
                let found: Installation = call.read(&self.send(&call, &claim).await?)?;
                found.id
            }
        };
        let path = format!("app/installations/{installation}/access_tokens");
        let call = Call::new(Method::POST, &path);
        let token: Token = call.read(&self.send(&call, &claim).await?)?;
        Ok(held.insert(token).token.clone())
    }

    /// Waits out rate limits, and repeats what is safe to repeat.
    async fn send(&self, call: &Call, bearer: &str) -> Result<Response<Vec<u8>>> {
        let (mut backoff, mut repeats) = (Backoff::default(), 0..REPEATS);
        loop {
            let error = match self.exchange(call, bearer).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if let Some(wait) = rate_limit(&response, Timestamp::now()) => {
                    self.pool.metrics.count(metrics::RATE_LIMITS);
                    let seconds = wait.as_secs();
                    self.pool.say(&format!(
                        "GitHub's rate limit is reached: waiting {seconds}s"
                    ));
                    continue;
                }
                Ok(response) => call.refused(&response),
                Err(error) => error,
            };
            if !is_passing(&error) {
                return Err(error);
            }
            self.pool.metrics.count(metrics::API_ERRORS);
            if call.method == Method::POST || repeats.next().is_none() {
                return Err(error);
            }
            sleep(backoff.pause()).await;
        }
    }

    async fn exchange(&self, call: &Call, bearer: &str) -> Result<Response<Vec<u8>>> {
        let request = Request::builder()
            .method(&call.method)
            .uri(format!("{}{}", self.base, call.path))
            .header("accept", "application/vnd.github+json")
            .header("x-github-api-version", VERSION)
            .header("authorization", format!("Bearer {bearer}"))
            .header("content-type", "application/json")
            .body(call.body.clone())
            .map_err(|error| call.unreachable(error))?;
        let mut turn = Arc::clone(&self.turn).lock_owned().await;
        sleep_until(*turn).await;
        let client = self.client.clone();
        // The turn ends with the request, even if its caller has stopped waiting for it.
        let exchange = move || -> Result<_, ureq::Error> {
            let response = match request.method() {
                &Method::POST => client.run(request),
                _ => client.run(request.map(drop)),
            };
            let (head, mut body) = response?.into_parts();
            let response = Response::from_parts(head, body.read_to_vec()?);
            if let Some(wait) = rate_limit(&response, Timestamp::now()) {
                *turn = Instant::now() + wait;
            }
            Ok(response)
        };
        let exchanged = tokio::task::spawn_blocking(exchange).await;
        exchanged
            .map_err(|error| call.unreachable(error))?
            .map_err(|error| call.unreachable(error))
    }
}

/// Whether the same request may well succeed later.
pub(super) fn is_passing(error: &Error) -> bool {
    matches!(
        error,
        Error::Unreachable { .. } | Error::Api { status: 500.., .. }
    )
}

struct Call {
    method: Method,
    path: String,
    body: String,
}

impl Call {
    fn new(method: Method, path: &str) -> Self {
        Self {
            method,
            path: path.into(),
            body: String::new(),
        }
    }

    fn request(&self) -> String {
        let path = self.path.split('?').next().unwrap_or_default();
        format!("{} /{path}", self.method)
    }

    fn read<T: DeserializeOwned>(&self, response: &Response<Vec<u8>>) -> Result<T> {
        // The parser's own message could quote a token.
        serde_json::from_slice(response.body())
            .map_err(|_| self.unreachable("the answer is not what GitHub's API gives. Check `api`"))
    }

    fn unreachable(&self, cause: impl ToString) -> Error {
        Error::Unreachable {
            request: self.request(),
            cause: one_line(cause.to_string().as_bytes()),
        }
    }

    fn refused(&self, response: &Response<Vec<u8>>) -> Error {
        Error::Api {
            request: self.request(),
            status: response.status().as_u16(),
            message: message(response),
        }
    }
}

fn message(response: &Response<Vec<u8>>) -> String {
    let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let usual = response.status().canonical_reason();
    one_line(
        body["message"]
            .as_str()
            .or(usual)
            .unwrap_or_default()
            .as_bytes(),
    )
}

/// How long to send nothing after `response`.
fn rate_limit(response: &Response<Vec<u8>>, now: Timestamp) -> Option<Duration> {
    let number = |name| {
        response
            .headers()
            .get(name)?
            .to_str()
            .ok()?
            .parse::<i64>()
            .ok()
    };
    let status = response.status();
    if !status.is_success() && ![403, 429].contains(&status.as_u16()) {
        return None;
    }
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let until_reset = reset.map(|at| at.saturating_sub(now.as_second()).saturating_add(1));
    match number("retry-after").or(until_reset) {
        Some(seconds) => Some(Duration::from_secs(seconds.max(1).unsigned_abs()).min(LONGEST_WAIT)),
        None if status.is_success() => None,
        None => (status == StatusCode::TOO_MANY_REQUESTS
            || message(response).contains("rate limit"))
        .then_some(USUAL_WAIT),
    }
}

fn next_page(headers: &HeaderMap) -> Option<&str> {
    let links = headers.get("link")?.to_str().ok()?;
    links.split('<').find_map(|link| {
        let (url, relation) = link.split_once('>')?;
        relation.contains("rel=\"next\"").then_some(url)
    })
}

/// Pauses that double, from about a second to about five minutes.
#[derive(Default)]
pub(super) struct Backoff(u32);

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        let pause = Duration::from_secs(1 << self.0);
        self.0 = (self.0 + 1).min(8);
        // Slots that failed together do not all come back together.
        pause.mul_f32(1.0 + fastrand::f32() / 4.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(status: u16, headers: &[(&str, &str)], body: &str) -> Response<Vec<u8>> {
        let head = Response::builder().status(status);
        let head = headers
            .iter()
            .fold(head, |head, (k, v)| head.header(*k, *v));
        head.body(body.into()).unwrap()
    }

    #[test]
    fn each_kind_of_rate_limit_gives_its_wait_and_a_missing_permission_none() {
        let spent = [
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", "1090"),
        ];
        let left = [
            ("x-ratelimit-remaining", "7"),
            ("x-ratelimit-reset", "1090"),
        ];
        let secondary = r#"{"message": "You have exceeded a secondary rate limit."}"#;
        for (response, seconds) in [
            (response(403, &spent, ""), Some(91)),
            (response(200, &spent, ""), Some(91)),
            (response(429, &[("retry-after", "7")], ""), Some(7)),
            (response(429, &[("retry-after", "999999")], ""), Some(3600)),
            (response(403, &left, secondary), Some(60)),
            (response(403, &left, r#"{"message": "Forbidden"}"#), None),
            (response(200, &left, ""), None),
            (response(404, &spent, ""), None),
        ] {
            let wait = rate_limit(&response, Timestamp::from_second(1000).unwrap());
            assert_eq!(wait.map(|wait| wait.as_secs()), seconds, "{response:?}");
        }
    }

    #[test]
    fn the_next_page_is_found_among_the_other_links() {
        let links = r#"<https://a.test/?page=1>; rel="prev", <https://a.test/?page=3>; rel="next""#;
        let response = response(200, &[("link", links)], "");
        assert_eq!(
            next_page(response.headers()),
            Some("https://a.test/?page=3")
        );
    }
}
