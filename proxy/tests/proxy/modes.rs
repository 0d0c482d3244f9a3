//! The network modes, and changing the rules of a running proxy.

use std::time::Duration;

use belljar_proxy::audit::{Decision, Record, Suggestion};
use belljar_proxy::{Answer, Error};
use hyper::Response;
use tokio::sync::broadcast::Receiver;

use crate::mock::{Mock, full};
use crate::rig::{Reply, Rig, Wire, parse_policy, request};

const ASK: &str = "network = { mode = 'ask', deny = ['git.test'] }";

/// Waits until something is held, and returns its question's number.
async fn next_question(live: &mut Receiver<Record>) -> u64 {
    loop {
        let record = live.recv().await.unwrap();
        if record.decision == Decision::Hold {
            return record.question.unwrap();
        }
    }
}

/// Sends a request, gives `answer` once it is held, and returns the reply.
async fn get_and_answer(rig: &Rig, host: &str, answer: Answer) -> Reply {
    let mut live = rig.proxy.subscribe();
    let user = async {
        rig.proxy
            .answer(next_question(&mut live).await, answer)
            .unwrap()
    };
    tokio::join!(rig.get(Wire::Http1, host, "/"), user).0
}

/// Deny rules, address checks and secrets' host lists still apply.
#[tokio::test]
async fn permissive_mode_keeps_checks() {
    let mock = Mock::ok();
    let policy = "network = { mode = 'permissive', deny = ['git.test', { host = 'a.wild.test', methods = ['PUT'] }] }
                  secrets.T = { hosts = ['api.test'], command = ['echo', 'madeUpMadeUp'] }";
    let rig = Rig::new(policy, mock.port).await;
    let placeholder = rig.env("T");
    rig.fetch(
        "other.test",
        request("GET", "/", &[("x-api-key", &placeholder)]),
    )
    .await
    .expect(200, "ok");
    assert_eq!(mock.seen()[0].headers["x-api-key"], placeholder);

    rig.get(Wire::Http1, "git.test", "/")
        .await
        .expect(403, "deny git.test");
    let mut guest = rig
        .connect_as(Wire::Http1, "a.wild.test", 8443, "a.wild.test")
        .await;
    guest
        .fetch(request("PUT", "/", &[]))
        .await
        .expect(403, "deny");
    rig.resolve("local.test", "127.0.0.1");
    let reply = rig
        .raw("local.test", mock.port, "GET / HTTP/1.1\r\n\r\n")
        .await;
    assert!(reply.contains("a loopback address"), "{reply}");
    assert_eq!(mock.connections(), 1);
}

/// The suggested policy allows the same run, and no more.
#[tokio::test]
async fn suggested_policy_is_minimal() {
    let mock = Mock::ok();
    let run = async |rig: &Rig| {
        let mut statuses = Vec::new();
        for (host, method, path) in [
            ("api.test", "GET", "/v1/a"),
            ("api.test", "POST", "/v2/b"),
            ("other.test", "GET", "/"),
            ("a.wild.test", "GET", "/"),
            ("git.test", "GET", "/"),
        ] {
            statuses.push(rig.fetch(host, request(method, path, &[])).await.status);
        }
        let raw = rig.raw("other.test", 5432, "GET / HTTP/1.1\r\n\r\n").await;
        (statuses, raw.contains("403 Forbidden"))
    };
    for mode in ["learn", "permissive"] {
        let policy = format!(
            "[network]\nmode = '{mode}'\ndeny = ['git.test']
             allow = ['*.wild.test', 'unused.test', {{ host = 'api.test', paths = ['/v1/**'] }}]"
        );
        let rig = Rig::new(&policy, mock.port).await;
        assert_eq!(
            run(&rig).await.0[2],
            if mode == "learn" { 403 } else { 200 }
        );
        rig.fetch("api.test", request("POST", "/**", &[])).await;
        let mut suggestion = Suggestion::new(&parse_policy(&policy));
        rig.records()
            .iter()
            .for_each(|record| suggestion.add(record));
        let suggestion = suggestion.to_string();
        assert!(
            !suggestion.contains("unused") && !suggestion.contains("*.wild"),
            "{suggestion}"
        );

        let rig = Rig::new(&suggestion, mock.port).await;
        assert_eq!(
            run(&rig).await,
            (vec![200, 200, 200, 200, 403], false),
            "{suggestion}"
        );
        rig.fetch("api.test", request("POST", "/v2/c", &[]))
            .await
            .expect(403, "no rule");
    }
}

#[tokio::test]
async fn ask_mode_answers() {
    let mock = Mock::ok();
    let rig = Rig::new(ASK, mock.port).await;
    get_and_answer(&rig, "other.test", Answer::Never)
        .await
        .expect(403, "never");
    rig.get(Wire::Http1, "other.test", "/")
        .await
        .expect(403, "never");
    rig.get(Wire::Http1, "git.test", "/")
        .await
        .expect(403, "deny git.test");
    assert_eq!(mock.connections(), 0);

    get_and_answer(&rig, "api.test", Answer::Once)
        .await
        .expect(200, "ok");
    get_and_answer(&rig, "api.test", Answer::Always)
        .await
        .expect(200, "ok");
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(200, "ok");
    assert!(matches!(
        rig.proxy.answer(1, Answer::Once),
        Err(Error::NoQuestion(1))
    ));
}

#[tokio::test]
async fn always_keeps_narrowed_limits() {
    let policy = "network = { mode = 'ask', allow = [{ host = 'git.test', repos = ['me/app'], push = [] }] }";
    let rig = Rig::new(policy, Mock::ok().port).await;
    get_and_answer(&rig, "git.test", Answer::Always)
        .await
        .expect(200, "ok");
    rig.get(Wire::Http1, "git.test", "/")
        .await
        .expect(200, "ok");
    rig.fetch(
        "git.test",
        request("POST", "/me/app.git/git-receive-pack", &[]),
    )
    .await
    .expect(403, "only fetches");

    let mut suggestion = Suggestion::new(&parse_policy(policy));
    rig.records()
        .iter()
        .for_each(|record| suggestion.add(record));
    assert!(
        suggestion.to_string().contains(r#"paths = ["/"]"#),
        "{suggestion}"
    );
}

#[tokio::test]
async fn new_rule_releases_held_traffic() {
    let mock = Mock::ok();
    let rig = Rig::new(ASK, mock.port).await;
    let mut live = rig.proxy.subscribe();
    let user = async {
        next_question(&mut live).await;
        next_question(&mut live).await;
        assert_eq!((rig.proxy.held().len(), mock.connections()), (2, 0));
        rig.proxy.allow("api.test:*".parse().unwrap()).unwrap();
    };
    let (web, raw, ()) = tokio::join!(
        rig.get(Wire::Http2, "api.test", "/"),
        rig.raw("api.test", 5432, "GET / HTTP/1.1\r\n\r\n"),
        user
    );
    web.expect(200, "ok");
    assert!(!raw.contains("belljar") && mock.connections() == 2, "{raw}");
    assert!(rig.proxy.held().is_empty());
}

#[tokio::test]
async fn unanswered_question_is_refused() {
    let rig = Rig::with(ASK, Mock::ok().port, |config| {
        config.limits.answer = Duration::from_millis(50)
    })
    .await;
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(403, "nobody answered");
    assert!(rig.proxy.held().is_empty());
}

/// The rule applies to open connections, but does not override a deny rule.
#[tokio::test]
async fn new_rule_applies_at_once() {
    let rig = Rig::new("network.deny = ['git.test']", Mock::ok().port).await;
    let mut guest = rig.connect(Wire::Http1, "api.test").await;
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(403, "no rule");
    rig.proxy.allow("api.test".parse().unwrap()).unwrap();
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(200, "ok");

    assert!(matches!(
        rig.proxy.allow("git.test".parse().unwrap()),
        Err(Error::Denied { .. })
    ));
    rig.proxy.allow("*".parse().unwrap()).unwrap();
    rig.get(Wire::Http1, "git.test", "/")
        .await
        .expect(403, "deny git.test");
}

/// A connection that is open already ends with its rule, unless another rule allows it.
#[tokio::test]
async fn removed_rule_closes_connections() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let policy = "network.allow = ['api.test:5432', 'git.test:5432', 'git.test:*']";
    let rig = Rig::new(policy, Mock::ok().port).await;
    let mut streams = ["api.test", "git.test"].map(|host| rig.dial(host, 5432));
    let mut buffer = [0; 1024];
    let mut is_served = async |stream: &mut tokio::io::DuplexStream| {
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.is_ok()
            && stream.read(&mut buffer).await.unwrap() > 0
    };
    for stream in &mut streams {
        assert!(is_served(stream).await);
    }

    let remove = |rule: &str| rig.proxy.remove_allow(&rule.parse().unwrap());
    assert!(!remove("api.test").was_found);
    assert_eq!(remove("api.test:5432").remaining, None);
    let other = remove("git.test:5432").remaining.unwrap();
    assert_eq!(other.text, "allow git.test:*");
    let [api, git] = &mut streams;
    let mut rest = Vec::new();
    let closed = tokio::time::timeout(Duration::from_secs(10), api.read_to_end(&mut rest));
    closed.await.expect("the connection stays open").unwrap();
    assert!(is_served(git).await);
}

#[tokio::test]
async fn index_redirect_allows_download() {
    let mock = Mock::http(|_| async {
        let redirect = Response::builder()
            .status(302)
            .header("location", "https://other.test/files/a.deb");
        redirect.body(full("moved")).unwrap()
    });
    let rig = Rig::new(
        "network.allow = [{ host = 'api.test', methods = ['GET'], index = 'redirects' }]",
        mock.port,
    )
    .await;
    rig.get(Wire::Http1, "other.test", "/files/a.deb")
        .await
        .expect(403, "no rule");
    rig.fetch(
        "api.test",
        request(
            "GET",
            "/pool/a.deb",
            &[("x-outside-url", "https://evil.test")],
        ),
    )
    .await;
    assert!(!mock.seen()[0].headers.contains_key("x-outside-url"));
    rig.get(Wire::Http1, "other.test", "/files/a.deb")
        .await
        .expect(302, "moved");
    rig.fetch("other.test", request("PUT", "/files/a.deb", &[]))
        .await
        .expect(403, "no rule");
}
