//! Google's and Amazon's client libraries, against mocks that verify signatures independently.
//!
//! The guest has only placeholders (fake credentials), so the proxy has to sign or authorise each
//! request with the real ones.

use std::process::Command;

use belljar_tests::mocks::{Mock, RecordedRequest, reply};
use belljar_tests::{Scratch, TestCommand};
use serde_json::{Value, json};

use super::with_clients;
use crate::network::policy_flag;

const AWS_ID: &str = "AKIAMADEUPMADEUP2345";
const AWS_KEY: &str = "madeUp/Secret+KeyMadeUpSecretKeyMadeUp00";
const AWS_SESSION: &str = "madeUpSessionToken==";
const ACCESS_TOKEN: &str = "ya29.madeUpAccessToken";

/// A script that verifies a request's SigV4 signature. It follows the specification, and shares no
/// code with the proxy.
const SIGV4: &str = r#"
import hashlib, hmac, json, re, sys
from urllib.parse import quote
r = json.load(sys.stdin)
h = r["headers"]
scope, signed, given = re.fullmatch(r"\S+ Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)", h["authorization"]).groups()
path = r["path"] if "/s3/" in scope else quote(r["path"])
query = "&".join(sorted(p if "=" in p else p + "=" for p in r["query"].split("&") if p))
payload = h.get("x-amz-content-sha256") or hashlib.sha256(bytes(r["body"])).hexdigest()
lines = [r["method"], path, query, *(f"{name}:{h[name]}" for name in signed.split(";")), "", signed, payload]
text = "\n".join(["AWS4-HMAC-SHA256", h["x-amz-date"], scope, hashlib.sha256("\n".join(lines).encode()).hexdigest()])
key = b"AWS4" + r["key"].encode()
for part in [*scope.split("/"), text]:
    key = hmac.digest(key, part.encode(), "sha256")
sys.exit(key.hex() != given)
"#;

/// Runs [`SIGV4`] on the host, and returns whether [`AWS_KEY`] made the request's signature.
fn is_signed_by_the_real_key(request: &RecordedRequest) -> bool {
    let headers: Value = request
        .headers
        .keys()
        .map(|name| (name.as_str(), request.header(name.as_str())))
        .collect();
    let RecordedRequest {
        method,
        path,
        query,
        body,
        ..
    } = request;
    let input = json!({ "method": method, "path": path, "query": query, "headers": headers, "body": body, "key": AWS_KEY });
    TestCommand::from(Command::new("python3"))
        .args(["-c", SIGV4])
        .output_with(input.to_string().into())
        .code
        == 0
}

/// The proxy signs boto3's requests again with the real key.
#[test]
fn boto3_requests_are_re_signed() {
    let scratch = Scratch::new();
    let mock = Mock::start(|request| {
        match (is_signed_by_the_real_key(request), request.method.as_str()) {
            (false, _) => reply(
                403,
                &[],
                "<Error><Code>SignatureDoesNotMatch</Code></Error>",
            ),
            (true, "PUT") => reply(200, &[], ""),
            (true, "GET") => reply(200, &[], format!("{AWS_ID} {AWS_KEY} {AWS_SESSION}")),
            (true, _) => reply(200, &[], "{}"),
        }
    });
    scratch.write(
        "job.py",
        "import boto3, os, urllib.request
client = lambda name: boto3.client(name, region_name='eu-west-1', endpoint_url='https://aws.test')
s3 = client('s3')
s3.put_object(Bucket='b', Key='odd key/ü+x//y', Body=b'x' * 100000, Metadata={'a': 'b'})
echoed = s3.get_object(Bucket='b', Key='k', VersionId='a b/c')['Body'].read().decode().split()
print(echoed[:2] == [os.environ['AWS_ACCESS_KEY_ID'], os.environ['AWS_SECRET_ACCESS_KEY']], 'madeUp' in echoed[2])
client('lambda').invoke(FunctionName='arn:aws:lambda:eu-west-1:1:function:f', Payload=b'{}')
try:
    urllib.request.urlopen(s3.generate_presigned_url('get_object', {'Bucket': 'b', 'Key': 'k'}))
except urllib.error.HTTPError as error:
    print('cannot sign a presigned URL' in error.read().decode())",
    );
    let ran = mock
        .route(&["aws.test"], with_clients(&scratch))
        .arg(policy_flag(
            &scratch,
            "secrets.AWS = { kind = 'aws', hosts = ['aws.test'] }",
        ))
        .env("AWS_ACCESS_KEY_ID", AWS_ID)
        .env("AWS_SECRET_ACCESS_KEY", AWS_KEY)
        .env("AWS_SESSION_TOKEN", AWS_SESSION)
        .sh("AWS_EC2_METADATA_DISABLED=true python3 job.py")
        .output();
    assert_eq!(ran.success(), "True False\nTrue\n");
    assert_eq!(mock.seen().len(), 3);
    assert!(
        mock.seen()
            .iter()
            .all(|seen| seen.header("x-amz-security-token") == AWS_SESSION)
    );
}

/// google-auth works with placeholders, for a service account and for a refresh token.
#[test]
fn google_auth_placeholders() {
    let scratch = Scratch::new();
    let key = scratch.host("cd .. && openssl genpkey -algorithm RSA | tee key.pem");
    let account = json!({ "type": "service_account", "project_id": "p", "client_email": "bot@p.test", "private_key": key });
    let account = scratch.write(scratch.outside("account.json"), account.to_string());
    let user = json!({ "type": "authorized_user", "client_id": "c", "client_secret": "madeUpSecret", "refresh_token": "madeUpRefresh" });
    let mock = Mock::start(|request| match request.path.as_str() {
        "/token" => reply(
            200,
            &[],
            json!({ "access_token": ACCESS_TOKEN, "expires_in": 3599 }).to_string(),
        ),
        _ => reply(200, &[], request.header("authorization")),
    });
    scratch.write(
        "job.py",
        "import google.auth, json, os
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
account, project = google.auth.default(['read'])
user = Credentials.from_authorized_user_info(json.loads(os.environ['A_USER']))
for credentials in account, user:
    echoed = AuthorizedSession(credentials).get('https://storage.test/b').text
    print(project, 'madeUp' in echoed + credentials.token)",
    );
    let rules = "secrets.A_USER = { kind = 'google', hosts = ['storage.test'] }
                 secrets.GOOGLE_APPLICATION_CREDENTIALS = { kind = 'google', hosts = ['storage.test'] }";
    let ran = mock
        .route(
            &["storage.test", "oauth2.googleapis.com"],
            with_clients(&scratch),
        )
        .arg(policy_flag(&scratch, rules))
        .env("GOOGLE_APPLICATION_CREDENTIALS", account)
        .env("A_USER", user.to_string())
        .sh("NO_GCE_CHECK=true python3 job.py; cat $GOOGLE_APPLICATION_CREDENTIALS >&2")
        .output();
    assert_eq!(ran.success(), "p False\np False\n");
    assert!(
        ran.stderr.contains("BEGIN PRIVATE KEY")
            && !ran.stderr.contains(key.lines().nth(10).unwrap())
    );

    let [by_key, first, by_refresh, second] = &mock.seen()[..] else {
        panic!("{:?}", mock.seen())
    };
    assert!(
        [first, second]
            .iter()
            .all(|seen| seen.header("authorization") == format!("Bearer {ACCESS_TOKEN}"))
    );
    assert!(
        by_refresh
            .body
            .ends_with(b"client_secret=madeUpSecret&refresh_token=madeUpRefresh")
    );
    // RS256 has no randomness, so the real key gives the same signature again.
    let form = String::from_utf8(by_key.body.clone()).unwrap();
    let (message, signature) = form
        .split_once("assertion=")
        .unwrap()
        .1
        .rsplit_once('.')
        .unwrap();
    let again = scratch.host(&format!(
        "printf %s {message} | openssl dgst -sha256 -sign ../key.pem | basenc -w0 --base64url"
    ));
    assert_eq!(again.trim_end_matches('='), signature);
}
