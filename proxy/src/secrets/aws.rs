//! Signs the guest's AWS requests again, with the real keys.
//!
//! An AWS request never carries the secret key, so there is nothing to swap. With Signature Version
//! 4, the client computes an HMAC over the method, path, query, some headers and the body's hash.
//! The HMAC's key is derived from the secret key, the date, the region and the service. The client
//! then sends this header:
//!
//! `Authorization: AWS4-HMAC-SHA256 Credential=ID/DATE/REGION/SERVICE/aws4_request,`
//! `SignedHeaders=host;x-amz-date, Signature=HEX`
//!
//! The guest signs with placeholders: fake keys that no server accepts. The proxy recognises the
//! placeholder id, reads the region, service and header names, and replaces the header with a real
//! signature. It refuses the forms that it cannot sign: presigned URLs, signed chunks, SigV4a and
//! Signature Version 2.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4;
use belljar_mask::placeholder::{ALPHANUMERIC, SeededRandom, UPPER};
use belljar_policy::SecretSource;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue};
use hyper::http::request;
use serde::Deserialize;

use super::source::{Sensitive, Source};
use crate::error::SecretError;
use crate::http::{Body, BufferBudget};
use crate::refusal::Refusal;

pub(super) const ID_VARIABLE: &str = "AWS_ACCESS_KEY_ID";
pub(super) const KEY_VARIABLE: &str = "AWS_SECRET_ACCESS_KEY";
const TOKEN_VARIABLE: &str = "AWS_SESSION_TOKEN";
const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const PAYLOAD_HASH: &str = "x-amz-content-sha256";
/// The headers that the signer sets itself.
const SIGNER_HEADERS: [&str; 2] = ["x-amz-date", "x-amz-security-token"];
/// The services that sign a path exactly as it is written, without normalising it.
const S3_SERVICES: [&str; 4] = ["s3", "s3express", "s3-object-lambda", "s3-outposts"];
/// The limit on a body that is buffered to compute its hash. S3 requests state their hash in a
/// header, so they are not buffered.
const MAX_HASHED_BYTES: usize = 16 << 20;

/// The real keys, with the field names of a `credential_process`'s JSON.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Keys {
    pub access_key_id: Sensitive,
    pub secret_access_key: Sensitive,
    pub session_token: Option<Sensitive>,
}

impl Keys {
    /// Reads the keys from `source`, which may hold a `credential_process`'s JSON or a credentials
    /// file. From a file, reads the profile that `AWS_PROFILE` names, or `default`. If the source is
    /// a variable that holds no JSON, reads AWS's usual three variables instead.
    pub async fn read(source: &Source) -> Result<Self, SecretError> {
        let is_variable = matches!(source.from, SecretSource::Variable(_));
        let unreadable = SecretError::Malformed(
            "it is neither a credential_process's JSON nor a credentials file with keys for the profile",
        );
        match source.read().await {
            Ok(text) if text.expose().starts_with('{') => {
                serde_json::from_str(text.expose()).map_err(|_| unreadable)
            }
            Ok(text) if !is_variable => {
                let profile = source
                    .env
                    .get("AWS_PROFILE")
                    .map_or("default", String::as_str);
                Self::from_file(&text, profile).ok_or(unreadable)
            }
            Err(fault) if !is_variable => Err(fault),
            _ => Ok(Self {
                access_key_id: source.variable(ID_VARIABLE)?,
                secret_access_key: source.variable(KEY_VARIABLE)?,
                // Long-term keys have no session token.
                session_token: source.variable(TOKEN_VARIABLE).ok(),
            }),
        }
    }

    /// Reads one profile from the text of an AWS credentials file. Returns `None` if the text does
    /// not parse, or the profile lacks a key.
    fn from_file(text: &Sensitive, profile: &str) -> Option<Self> {
        let mut file = configparser::ini::Ini::new();
        file.read(text.expose().to_owned()).ok()?;
        let get = |key| file.get(profile, key).map(|value| Sensitive::new(&value));
        Some(Self {
            access_key_id: get(ID_VARIABLE)?,
            secret_access_key: get(KEY_VARIABLE)?,
            session_token: get(TOKEN_VARIABLE).filter(|token| !token.expose().is_empty()),
        })
    }
}

/// The placeholder keys that the guest gets.
pub(super) struct FakeKeys {
    pub id: String,
    pub key: String,
}

/// Returns the text of an AWS credentials file with these keys.
pub(super) fn credentials_file(id: &str, key: &str) -> String {
    format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {key}\n")
}

impl FakeKeys {
    /// Generates keys with the prefix and lengths of real long-term keys.
    pub fn new(random: &mut SeededRandom) -> Self {
        Self {
            id: format!("AKIA{}", random.text(UPPER, 16)),
            key: random.text(ALPHANUMERIC, 40),
        }
    }
}

/// The region, service and header names that the guest's `Authorization` header says it signed.
struct Scope {
    region: String,
    service: String,
    headers: Vec<String>,
}

impl Scope {
    /// Parses an `Authorization` header. Fails unless it is Signature Version 4.
    fn parse(authorization: &str) -> Result<Self, Refusal> {
        let (algorithm, parameters) = authorization.split_once(' ').unwrap_or_default();
        match algorithm {
            ALGORITHM => {}
            "AWS4-ECDSA-P256-SHA256" => return Err(unsignable("SigV4a, for several regions")),
            "AWS" => return Err(unsignable("Signature Version 2")),
            _ => return Err(unsignable("this kind of authorization")),
        }

        let parameter = |name| {
            parameters
                .split(',')
                .find_map(|part| part.trim().strip_prefix(name))
        };
        let credential: Vec<_> = parameter("Credential=")
            .unwrap_or_default()
            .split('/')
            .collect();
        let is_name = |name: &str| {
            name.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        match (credential.as_slice(), parameter("SignedHeaders=")) {
            ([_id, _date, region, service, "aws4_request"], Some(headers))
                if is_name(region) && is_name(service) =>
            {
                Ok(Self {
                    region: (*region).to_owned(),
                    service: (*service).to_owned(),
                    headers: headers.split(';').map(str::to_owned).collect(),
                })
            }
            _ => Err(unsignable("a malformed Authorization header")),
        }
    }
}

/// Replaces the guest's signature with one by `keys`, over the same headers. Buffers the whole body
/// to hash it, unless the request states the hash.
///
/// Fails on a form that cannot be signed, and on any call to STS (AWS's Security Token Service) but
/// `GetCallerIdentity`.
pub(super) async fn sign_again(
    keys: &Keys,
    head: &mut request::Parts,
    body: &mut Body,
    budget: &BufferBudget,
) -> Result<(), Refusal> {
    let text = |name: &str| {
        head.headers
            .get(name)
            .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    let scope = Scope::parse(&text(AUTHORIZATION.as_str()).unwrap_or_default())?;
    // The body of an STS request names its action, so it is always read.
    let is_sts = scope.service.eq_ignore_ascii_case("sts");

    let whole_body;
    let payload = match text(PAYLOAD_HASH) {
        Some(form) if form.starts_with("STREAMING-AWS4-") => {
            return Err(unsignable(&format!("a body in signed chunks ({form})")));
        }
        Some(stated) if !is_sts => SignableBody::Precomputed(stated),
        _ => {
            whole_body = budget
                .peek(body, "a body to sign", MAX_HASHED_BYTES, |_| Ok(false))
                .await?;
            if is_sts {
                check_sts_request(head, &whole_body)?;
            }
            SignableBody::Bytes(&whole_body)
        }
    };

    for name in SIGNER_HEADERS {
        head.headers.remove(name);
    }
    let authority = head
        .uri
        .authority()
        .map_or("", |authority| authority.as_str());
    let host = HeaderValue::from_str(authority).map_err(|error| unsignable(&error.to_string()))?;
    head.headers.insert(HOST, host);

    let signed = head.headers.iter().filter(|(name, _)| {
        *name == HOST || scope.headers.iter().any(|signed| signed == name.as_str())
    });
    let signed: Result<Vec<_>, _> = signed
        .map(|(name, value)| str::from_utf8(value.as_bytes()).map(|value| (name.as_str(), value)))
        .collect();
    let signed = signed.map_err(|_| unsignable("a header that is not UTF-8"))?;
    let request = SignableRequest::new(
        head.method.as_str(),
        head.uri.to_string(),
        signed.into_iter(),
        payload,
    );
    // The cause is dropped, and not logged either, since it could quote a key.
    let request = request.map_err(|_| unsignable("this request"))?;
    let added = signature_headers(keys, &scope, request).map_err(|_| unsignable("this request"))?;
    head.headers.extend(added);
    Ok(())
}

/// Returns the headers that sign `request`.
fn signature_headers(
    keys: &Keys,
    scope: &Scope,
    request: SignableRequest<'_>,
) -> Result<hyper::HeaderMap, crate::BoxError> {
    let token = keys
        .session_token
        .as_ref()
        .map(|token| token.expose().to_owned());
    let identity = Credentials::new(
        keys.access_key_id.expose(),
        keys.secret_access_key.expose(),
        token,
        None,
        "belljar",
    )
    .into();

    let mut settings = SigningSettings::default();
    if S3_SERVICES.contains(&scope.service.as_str()) {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    }
    let parameters = v4::SigningParams::builder()
        .identity(&identity)
        .region(&scope.region)
        .name(&scope.service)
        .time(SystemTime::now())
        .settings(settings)
        .build()?;

    let (instructions, _) = sign(request, &parameters.into())?.into_parts();
    instructions
        .headers()
        .map(|(name, value)| Ok((HeaderName::try_from(name)?, HeaderValue::from_str(value)?)))
        .collect()
}

/// Refuses a request to STS unless it is `GetCallerIdentity`. Nearly all other calls return new real
/// keys, which the proxy would not know to scrub.
fn check_sts_request(head: &request::Parts, body: &[u8]) -> Result<(), Refusal> {
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let parameters = form_urlencoded::parse(query).chain(form_urlencoded::parse(body));
    let actions: Vec<_> = parameters
        .filter(|(name, _)| name.eq_ignore_ascii_case("action"))
        .map(|(_, action)| action)
        .collect();
    if actions == ["GetCallerIdentity"]
        && head.uri.path() == "/"
        && !head.headers.contains_key("x-amz-target")
    {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "only GetCallerIdentity is signed for STS: its other calls hand out real keys",
    )
    .hint("assume the role on the host, with a secret whose command prints its keys"))
}

/// Returns the refusal for a form of request that the proxy cannot sign.
pub(super) fn unsignable(form: &str) -> Refusal {
    Refusal::forbidden(format!("the proxy cannot sign {form}"))
}
