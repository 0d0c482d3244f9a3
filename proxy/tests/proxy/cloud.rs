//! AWS and Google secrets, which need more than a swap. The black-box tests run the real client
//! libraries.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::{Value, json};

use crate::mock::{Body, Mock, full};
use crate::protocols::echo;
use crate::rig::{Reply, Rig, Wire, request};

const ACCESS_TOKEN: &str = "ya29.madeUpAccessToken";
const AWS_FILE: &str = "\u{feff}[other]\r\naws_access_key_id=no\r\n\r\n; mine\r\n[default]\r\nAWS_ACCESS_KEY_ID = AKIAMADEUPMADEUP2345\r\n\
                        aws_secret_access_key = madeUp/Secret+Key\r\naws_session_token = madeUpSession==\r\n";

async fn aws_rig(mock: &Mock) -> Rig {
    let policy = "secrets.AWS = { kind = 'aws', hosts = ['api.test'], file = '~/credentials' }";
    Rig::with(policy, mock.port, |config| {
        std::fs::write(config.audit_log.with_file_name("credentials"), AWS_FILE).unwrap();
    })
    .await
}

/// Sends a request that claims to be signed with the placeholder keys.
async fn aws_call(
    rig: &Rig,
    algorithm: &str,
    service: &str,
    headers: &[(&str, &str)],
    body: &'static str,
) -> Reply {
    let id = rig.env("AWS_ACCESS_KEY_ID");
    let authorization = format!(
        "{algorithm} Credential={id}/20300101/eu-west-1/{service}/aws4_request, SignedHeaders=host;x-amz-date;x-mine, Signature=00"
    );
    let headers = [
        &[("authorization", authorization.as_str()), ("x-mine", "1")],
        headers,
    ]
    .concat();
    rig.fetch(
        "api.test",
        request("POST", "/", &headers).map(|_| full(body)),
    )
    .await
}

/// The new signature covers the same headers.
#[tokio::test]
async fn aws_request_is_signed_again() {
    let mock = Mock::http(echo);
    let rig = aws_rig(&mock).await;
    let reply = aws_call(
        &rig,
        "AWS4-HMAC-SHA256",
        "sqs",
        &[],
        "I am AKIAMADEUPMADEUP2345, madeUpSession==",
    )
    .await;
    reply.expect(200, &format!("I am {}, ", rig.env("AWS_ACCESS_KEY_ID")));
    assert!(!reply.text().contains("madeUp"));
    let headers = &mock.seen()[0].headers;
    let authorization = headers["authorization"].to_str().unwrap();
    assert!(authorization.starts_with("AWS4-HMAC-SHA256 Credential=AKIAMADEUPMADEUP2345/"));
    assert!(authorization.contains(
        "/eu-west-1/sqs/aws4_request, SignedHeaders=host;x-amz-date;x-amz-security-token;x-mine,"
    ));
    assert_eq!(headers["x-amz-security-token"], "madeUpSession==");
}

#[tokio::test]
async fn aws_credential_process() {
    let mock = Mock::ok();
    let printed = r#"{"Version": 1, "AccessKeyId": "ASIAMADEUPMADEUP2345", "SecretAccessKey": "madeUp/Secret+Key", "SessionToken": "madeUpSession==", "Expiration": "2030-01-01T00:00:00+00:00"}"#;
    let policy = format!(
        "secrets.AWS = {{ kind = 'aws', hosts = ['api.test'], command = ['/bin/echo', '{printed}'] }}"
    );
    let rig = Rig::with(&policy, mock.port, |_| {}).await;
    aws_call(&rig, "AWS4-HMAC-SHA256", "sqs", &[], "").await;
    let headers = &mock.seen()[0].headers;
    let authorization = headers["authorization"].to_str().unwrap();
    assert!(authorization.contains("Credential=ASIAMADEUPMADEUP2345/"));
    assert_eq!(headers["x-amz-security-token"], "madeUpSession==");
}

/// Each refusal names the form that cannot be signed.
#[tokio::test]
async fn unsignable_aws_requests() {
    let mock = Mock::ok();
    let rig = aws_rig(&mock).await;
    let v4 = "AWS4-HMAC-SHA256";
    let chunked = [("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD")];
    aws_call(&rig, "AWS4-ECDSA-P256-SHA256", "s3", &[], "")
        .await
        .expect(403, "SigV4a");
    aws_call(&rig, "AWS", "s3", &[], "")
        .await
        .expect(403, "Signature Version 2");
    aws_call(&rig, v4, "s3", &chunked, "")
        .await
        .expect(403, "signed chunks");
    aws_call(&rig, v4, "sts", &[], "Action=GetSessionToken")
        .await
        .expect(403, "hand out real keys");
    aws_call(
        &rig,
        v4,
        "sts",
        &[],
        "Action=GetCallerIdentity&Action=AssumeRole",
    )
    .await
    .expect(403, "hand out real keys");
    let presigned = format!(
        "/?X-Amz-Credential={}%2F20300101",
        rig.env("AWS_ACCESS_KEY_ID")
    );
    rig.get(Wire::Http1, "api.test", &presigned)
        .await
        .expect(403, "a presigned URL");
    rig.get(Wire::Http1, "api.test", "/?X-Amz-Credential=AKIATHEIRS")
        .await
        .expect(403, "other than AWS");
    assert_eq!(mock.connections(), 0);
    aws_call(&rig, v4, "sts", &[], "Action=GetCallerIdentity")
        .await
        .expect(200, "ok");
}

/// A token endpoint that knows one refresh token and takes any assertion, and an API that echoes.
async fn google(request: Request<Incoming>) -> Response<Body> {
    if let Some(token) = request.headers().get("authorization") {
        return Response::new(full(token.as_bytes().to_vec()));
    }
    let form = String::from_utf8(request.collect().await.unwrap().to_bytes().into()).unwrap();
    if form.contains("refresh_token=madeUpRefresh") || form.contains("assertion=") {
        return Response::new(full(
            json!({ "access_token": ACCESS_TOKEN, "expires_in": 3599 }).to_string(),
        ));
    }
    let error = json!({ "error": "invalid_grant", "error_description": form });
    Response::builder()
        .status(400)
        .body(full(error.to_string()))
        .unwrap()
}

/// Starts a proxy with `account` as a secret. Also returns the guest's credentials file.
async fn google_rig(mock: &Mock, account: Value) -> (Rig, Value) {
    let policy = "secrets.G = { kind = 'google', hosts = ['api.test'] }";
    let rig = Rig::with(policy, mock.port, |config| {
        config.env.insert("G".into(), account.to_string());
    })
    .await;
    let file = serde_json::from_str(&rig.file(&rig.env("GOOGLE_APPLICATION_CREDENTIALS"))).unwrap();
    (rig, file)
}

/// Returns an `authorized_user` credentials file.
fn authorized_user(refresh_token: &str) -> Value {
    json!({ "type": "authorized_user", "client_id": "id", "client_secret": "madeUpSecret", "refresh_token": refresh_token })
}

/// Sends a token request whose form has one field.
async fn ask_for_token(rig: &Rig, field: &str, value: &str) -> Reply {
    let form = form_urlencoded::Serializer::new(String::new())
        .append_pair(field, value)
        .finish();
    rig.fetch(
        "oauth2.googleapis.com",
        request("POST", "/token", &[]).map(|_| full(form)),
    )
    .await
}

/// Calls the API with `token`, and asserts that only the server sees the real access token.
async fn assert_token_is_swapped(rig: &Rig, mock: &Mock, token: &str) {
    let reply = rig
        .fetch(
            "api.test",
            request("GET", "/", &[("authorization", &format!("Bearer {token}"))]),
        )
        .await;
    reply.expect(200, "Bearer ya29.");
    assert!(!reply.text().contains(ACCESS_TOKEN));
    assert_eq!(
        mock.seen().last().unwrap().headers["authorization"],
        format!("Bearer {ACCESS_TOKEN}")
    );
}

/// The host does the exchange once, and the guest gets a placeholder.
#[tokio::test]
async fn google_refresh_token() {
    let mock = Mock::http(google);
    let (rig, file) = google_rig(&mock, authorized_user("madeUpRefresh")).await;
    assert!(!file.to_string().contains("madeUp"));
    for _ in 0..2 {
        let reply = ask_for_token(
            &rig,
            "refresh_token",
            file["refresh_token"].as_str().unwrap(),
        )
        .await;
        let answer: Value = serde_json::from_slice(&reply.bytes).unwrap();
        assert_ne!(answer["access_token"], ACCESS_TOKEN);
        assert_token_is_swapped(&rig, &mock, answer["access_token"].as_str().unwrap()).await;
    }
    ask_for_token(&rig, "refresh_token", "theirs")
        .await
        .expect(403, "no rule");
    assert_eq!(
        mock.seen()
            .iter()
            .filter(|seen| seen.uri.path() == "/token")
            .count(),
        1
    );
}

/// The refusal names the secret, and quotes none of it.
#[tokio::test]
async fn failed_token_exchange() {
    let (rig, file) = google_rig(&Mock::http(google), authorized_user("revokedRefresh")).await;
    let reply = ask_for_token(
        &rig,
        "refresh_token",
        file["refresh_token"].as_str().unwrap(),
    )
    .await;
    reply.expect(
        502,
        "the token exchange for G failed: 400 Bad Request, invalid_grant",
    );
    assert!(!reply.text().contains("revoked"));
}

/// The guest can get access tokens, and no other kind of token.
#[tokio::test]
async fn google_service_account() {
    use rsa::pkcs8::{EncodePrivateKey, LineEnding};
    let key = rsa::RsaPrivateKey::new(&mut rsa::rand_core::OsRng, 2048).unwrap();
    let key = key.to_pkcs8_pem(LineEnding::LF).unwrap().to_string();
    let mock = Mock::http(google);
    let account =
        json!({ "type": "service_account", "client_email": "bot@p.test", "private_key": key });
    let (rig, file) = google_rig(&mock, account).await;
    assert_ne!(file["private_key"], key);

    let jwt = |claims: Value| {
        format!(
            "e30.{}.c2ln",
            BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())
        )
    };
    let ask_with_claim = async |name: &str, value: &str| {
        ask_for_token(
            &rig,
            "assertion",
            &jwt(json!({ "iss": "bot@p.test", name: value })),
        )
        .await
    };
    ask_with_claim("scope", "read")
        .await
        .expect(200, "access_token");
    ask_with_claim("target_audience", "https://run.test")
        .await
        .expect(403, "ID token");
    ask_with_claim("sub", "boss@p.test")
        .await
        .expect(403, "another user");
    // Cloud libraries skip the exchange, and present a token that they signed themselves.
    assert_token_is_swapped(&rig, &mock, &jwt(json!({ "iss": "bot@p.test" }))).await;
}
