//! A client for GitHub's REST API, with authentication, rate limits, retries and pagination.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode};

use super::backoff::Backoff;
use super::login;
use super::settings::{Login, Settings};
use crate::blocking::spawn_blocking;
use crate::event::JobEvent;
use crate::runner::metrics;
use crate::runner::pool::Pool;
use crate::runner::{Error, Result};
use crate::step::one_line;

const API_VERSION: &str = "2022-11-28";
const MAX_PAGES: usize = 200;
/// How often an idempotent request is retried after a transient failure.
const MAX_RETRIES: u32 = 3;
/// An App's token is renewed this long before it expires.
const TOKEN_RENEWAL_MARGIN: SignedDuration = SignedDuration::from_mins(5);
/// The wait that GitHub's documentation asks for, when a response gives no time.
const DEFAULT_RATE_LIMIT_WAIT: Duration = Duration::from_secs(60);
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(60 * 60);

pub(super) struct Api {
    pool: Arc<Pool>,
    client: ureq::Agent,
    /// The API's URL, which ends with a slash.
    base_url: String,
    /// `repos/OWNER/NAME` or `orgs/NAME`.
    target: String,
    login: Login,
    app_token: Mutex<Option<AppToken>>,
    /// The earliest time for the next request. It stays locked during a request, because GitHub
    /// asks clients to send one request at a time.
    next_request_at: Arc<Mutex<Instant>>,
}

#[derive(Deserialize)]
struct AppToken {
    token: String,
    expires_at: Timestamp,
}

impl Api {
    pub fn new(pool: Arc<Pool>, settings: &Settings) -> Self {
        Self {
            pool,
            client: settings.api.client(),
            base_url: format!("{}/", settings.api.0.as_str().trim_end_matches('/')),
            target: settings.target.clone(),
            login: settings.login.clone(),
            app_token: Mutex::default(),
            next_request_at: Arc::new(Mutex::new(Instant::now())),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let call = Call::new(Method::GET, path);
        call.parse(&self.send_authenticated(&call).await?)
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let call = Call {
            body: body.to_string(),
            ..Call::new(Method::POST, path)
        };
        call.parse(&self.send_authenticated(&call).await?)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send_authenticated(&Call::new(Method::DELETE, path))
            .await?;
        Ok(())
    }

    /// Returns the pages of a list, and silently stops after [`MAX_PAGES`]. Fails if a link to the
    /// next page leads outside the API's base URL.
    pub async fn get_pages<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let mut pages = Vec::new();
        let mut path = format!("{path}?per_page=100");
        while pages.len() < MAX_PAGES {
            let call = Call::new(Method::GET, &path);
            let response = self.send_authenticated(&call).await?;
            pages.push(call.parse(&response)?);
            let Some(url) = next_page(response.headers()) else {
                break;
            };
            // The token must not be sent to another server.
            let Some(next_path) = url.strip_prefix(&self.base_url) else {
                return Err(call.failure("its next page is not under `api`"));
            };
            path = next_path.into();
        }
        Ok(pages)
    }

    /// Sends `call` with the current token, and once more with a new token if GitHub rejects it.
    async fn send_authenticated(&self, call: &Call) -> Result<Response<Vec<u8>>> {
        match self.send_with_retries(call, &self.token().await?).await {
            // A token can be revoked, or expire early by GitHub's clock.
            Err(error) if error.http_status() == Some(401) => {
                debug!("GitHub rejected the token, retrying with a new one");
                *self.app_token.lock().await = None;
                self.send_with_retries(call, &self.token().await?).await
            }
            result => result,
        }
    }

    /// Returns the token for a request. A token file is read every time, so it can be replaced.
    async fn token(&self) -> Result<String> {
        match &self.login {
            Login::Variable(name) => login::token_from_variable(name),
            Login::File(path) => login::token_from_file(path),
            Login::App {
                id,
                key_file,
                installation,
            } => self.app_token(*id, key_file, *installation).await,
        }
    }

    /// Returns a GitHub App's cached installation token, or requests a new one if it expires soon.
    async fn app_token(
        &self,
        app_id: u64,
        key_file: &Path,
        installation: Option<u64>,
    ) -> Result<String> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        let mut cached = self.app_token.lock().await;
        if let Some(token) = &*cached
            && token.expires_at > Timestamp::now() + TOKEN_RENEWAL_MARGIN
        {
            return Ok(token.token.clone());
        }

        let jwt = login::app_jwt(app_id, key_file)?;
        let installation = match installation {
            Some(id) => id,
            None => {
                let call = Call::new(Method::GET, &format!("{}/installation", self.target));
                let found: Installation =
                    call.parse(&self.send_with_retries(&call, &jwt).await?)?;
                found.id
            }
        };
        let path = format!("app/installations/{installation}/access_tokens");
        let call = Call::new(Method::POST, &path);
        let token: AppToken = call.parse(&self.send_with_retries(&call, &jwt).await?)?;
        debug!(expires_at = %token.expires_at, "renewed the GitHub App's token");
        Ok(cached.insert(token).token.clone())
    }

    /// Sends `call`, and returns its 2xx response. Any other status is an error.
    ///
    /// After a rate limit it waits and retries, without a limit on the tries. After a transient
    /// failure it retries a few times, unless `call` is a POST, which is not idempotent.
    async fn send_with_retries(&self, call: &Call, bearer: &str) -> Result<Response<Vec<u8>>> {
        let mut backoff = Backoff::default();
        let mut retries = 0;
        loop {
            let error = match self.send_once(call, bearer).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if let Some(wait) = rate_limit_wait(&response, Timestamp::now()) => {
                    debug!(method = %call.method, ?wait, "GitHub's rate limit is reached, retrying");
                    self.pool.metrics.increment(metrics::RATE_LIMITS);
                    self.pool.host.report(&JobEvent::RateLimited(wait));
                    // `send_once` does the waiting.
                    continue;
                }
                Ok(response) => call.error_response(&response),
                Err(error) => error,
            };
            if !error.is_transient() {
                return Err(error);
            }
            self.pool.metrics.increment(metrics::API_ERRORS);
            if call.method == Method::POST || retries == MAX_RETRIES {
                return Err(error);
            }
            retries += 1;
            let delay = backoff.next_delay();
            let status = error.http_status();
            debug!(method = %call.method, status, retries, ?delay, "retrying a request to GitHub");
            sleep(delay).await;
        }
    }

    /// Waits for earlier requests and for any rate limit, sends `call`, and returns the response,
    /// whatever its status. If the response shows a rate limit, the next request will wait for it.
    async fn send_once(&self, call: &Call, bearer: &str) -> Result<Response<Vec<u8>>> {
        let request = Request::builder()
            .method(&call.method)
            .uri(format!("{}{}", self.base_url, call.path))
            .header("accept", "application/vnd.github+json")
            .header("x-github-api-version", API_VERSION)
            .header("authorization", format!("Bearer {bearer}"))
            .header("content-type", "application/json")
            .body(call.body.clone())
            .map_err(|error| call.failure(error))?;
        let mut next_request_at = Arc::clone(&self.next_request_at).lock_owned().await;
        sleep_until(*next_request_at).await;

        let client = self.client.clone();
        // The thread owns the lock, so the lock outlasts the request even if this future is
        // dropped.
        let send = move || -> Result<_, ureq::Error> {
            let response = match request.method() {
                &Method::POST => client.run(request),
                _ => client.run(request.map(drop)),
            };
            let (head, mut body) = response?.into_parts();
            let response = Response::from_parts(head, body.read_to_vec()?);
            if let Some(wait) = rate_limit_wait(&response, Timestamp::now()) {
                *next_request_at = Instant::now() + wait;
            }
            Ok(response)
        };
        spawn_blocking(send)
            .await
            .map_err(|error| call.failure(error))?
            .map_err(|error| call.failure(error))
    }
}

/// One request to the API, without its credentials.
struct Call {
    method: Method,
    /// The path and the query, relative to the API's base URL.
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

    /// Returns the method and the path without its query, for an error message.
    fn describe(&self) -> String {
        let path = self.path.split('?').next().unwrap_or_default();
        format!("{} /{path}", self.method)
    }

    /// Parses the JSON body of the response to this call.
    fn parse<T: DeserializeOwned>(&self, response: &Response<Vec<u8>>) -> Result<T> {
        // The parser's own message could quote a token.
        serde_json::from_slice(response.body())
            .map_err(|_| self.failure("the answer is not what GitHub's API gives. Check `api`"))
    }

    /// Returns the error for a call that got no usable response.
    fn failure(&self, cause: impl ToString) -> Error {
        Error::RequestFailed {
            request: self.describe(),
            cause: one_line(cause.to_string().as_bytes()),
        }
    }

    /// Returns the error for a response whose status is not 2xx.
    fn error_response(&self, response: &Response<Vec<u8>>) -> Error {
        Error::Api {
            request: self.describe(),
            status: response.status().as_u16(),
            message: error_message(response),
        }
    }
}

/// Returns the `message` in the response's JSON body, or else the standard name of its status.
fn error_message(response: &Response<Vec<u8>>) -> String {
    let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let message = body["message"]
        .as_str()
        .or(response.status().canonical_reason());
    one_line(message.unwrap_or_default().as_bytes())
}

/// Returns how long to wait before the next request, if `response` shows that a limit is reached.
///
/// A successful response counts too, if it used the last request of the quota.
fn rate_limit_wait(response: &Response<Vec<u8>>, now: Timestamp) -> Option<Duration> {
    let status = response.status();
    if !status.is_success() && !matches!(status.as_u16(), 403 | 429) {
        return None;
    }
    let headers = response.headers();
    let clamp =
        |seconds: i64| Duration::from_secs(seconds.max(1).unsigned_abs()).min(MAX_RATE_LIMIT_WAIT);
    if let Some(seconds) = integer_header(headers, "retry-after") {
        return Some(clamp(seconds));
    }
    if integer_header(headers, "x-ratelimit-remaining") == Some(0)
        && let Some(reset_at) = integer_header(headers, "x-ratelimit-reset")
    {
        return Some(clamp(
            reset_at.saturating_sub(now.as_second()).saturating_add(1),
        ));
    }
    if status.is_success() {
        return None;
    }
    // A 403 can also mean a missing permission.
    let is_limited =
        status == StatusCode::TOO_MANY_REQUESTS || error_message(response).contains("rate limit");
    is_limited.then_some(DEFAULT_RATE_LIMIT_WAIT)
}

fn integer_header(headers: &HeaderMap, name: &str) -> Option<i64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// Returns the URL of the next page, from the `Link` header.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let links = headers.get("link")?.to_str().ok()?;
    links.split('<').find_map(|link| {
        let (url, relation) = link.split_once('>')?;
        relation.contains("rel=\"next\"").then_some(url)
    })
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

    /// Each kind of rate limit gives its own wait. A missing permission gives none.
    #[test]
    fn rate_limit_waits() {
        let exhausted = [
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", "1090"),
        ];
        let left = [
            ("x-ratelimit-remaining", "7"),
            ("x-ratelimit-reset", "1090"),
        ];
        let secondary = r#"{"message": "You have exceeded a secondary rate limit."}"#;
        for (response, seconds) in [
            (response(403, &exhausted, ""), Some(91)),
            (response(200, &exhausted, ""), Some(91)),
            (response(429, &[("retry-after", "7")], ""), Some(7)),
            (response(429, &[("retry-after", "999999")], ""), Some(3600)),
            (response(403, &left, secondary), Some(60)),
            (response(403, &left, r#"{"message": "Forbidden"}"#), None),
            (response(200, &left, ""), None),
            (response(404, &exhausted, ""), None),
        ] {
            let wait = rate_limit_wait(&response, Timestamp::from_second(1000).unwrap());
            assert_eq!(wait.map(|wait| wait.as_secs()), seconds, "{response:?}");
        }
    }

    #[test]
    fn next_page_among_other_links() {
        let links = r#"<https://a.test/?page=1>; rel="prev", <https://a.test/?page=3>; rel="next""#;
        let response = response(200, &[("link", links)], "");
        assert_eq!(
            next_page(response.headers()),
            Some("https://a.test/?page=3")
        );
    }
}
