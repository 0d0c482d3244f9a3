//! Tests of the removal of secrets.

use serde_json::json;

use super::*;

/// Checks that exactly the parts of `text` between `«` and `»` are removed.
#[track_caller]
fn check(kind: TextKind, text: &str) {
    let mut scrubbed = text.replace(['«', '»'], "");
    let expected = regex("«[^»]*»").replace_all(text, REMOVED);
    let found = Redactor::default().scrub(&mut scrubbed, kind);
    assert_eq!((&*scrubbed, found), (&*expected, text.contains('«')));
}

#[test]
fn finds_by_format_or_label() {
    let block = |edge| format!("-----{edge} OPENSSH PRIVATE KEY-----");
    let key = format!("«{}\n{}\n{}»", block("BEGIN"), "A".repeat(70), block("END"));
    for text in [
        "Use «ghp_madeUpMadeUpMadeUp0123» for the API.",
        "export SERVICE_TOKEN=«madeUp12madeUp34»\r\n",
        "apiKey = '«madeUp12madeUp34»'",
        r#"curl -H "Authorization: Bearer «madeUp12madeUp34»" https://example.com"#,
        "curl -u me:«hunter» https://example.com",
        "psql postgres://me:«p@ssword»@db.example.com/app",
        "curl https://«hooks.slack.com/services/T0/B0/madeUpMadeUp12»",
        &key,
    ] {
        check(TextKind::Prose, text);
        check(TextKind::Setting, text);
    }
}

#[test]
fn settings_are_stricter_than_prose() {
    for text in [
        "notify --token «hunter» --level high",
        "PGPASSWORD=«hunter» psql",
        "mycli auth --password «hunter»",
        "mycli auth token=«abc»",
        "redis://valkey:6379?password=«abc»",
        r#"password="«correct horse & battery»" mycli "more""#,
        r#"{\"password\": \"«correct horse»\"}"#,
        "https://mcp.example.com/sse?key=«abc»&page=2",
        "https://mcp.example.com/s/«madeUpMadeUp12madeUpMadeUp»/mcp",
        "https://mcp.example.com/«01234567-89ab-cdef-0123-456789abcdef»",
    ] {
        check(TextKind::Setting, text);
        check(TextKind::Prose, &text.replace(['«', '»'], ""));
    }
}

#[test]
fn leaves_ordinary_text() {
    for text in [
        "token = base64decode(text)\nsecret = self.oauth2_secret_v2",
        "The password is in the vault. Token: ask your lead.",
        "use sk-learn-and-other-libraries, née scikit",
    ] {
        check(TextKind::Prose, text);
    }
    for text in [
        r#"curl -H "Authorization: Bearer $TOKEN" -u me:${PASSWORD} http://localhost:8080/a@b"#,
        "docker run -u 1000:1000 app@sha256:0123456789abcdef0123456789abcdef",
        "server --key-file ~/key.pem --path=compat --no-auth serve",
        "claude-sonnet-4-5-20250929",
        "ts=$(date -u +%Y-%m-%dT%H:%M:%SZ); docker run -u node:node app",
        "Bash(gh auth:*)",
    ] {
        check(TextKind::Setting, text);
    }
}

/// The values that were stripped are then removed from other text too.
#[test]
fn strips_secrets_from_settings() {
    let Value::Object(mut table) = json!({
        "apiKeyHelper": "echo key",
        "env": { "DB": "anything", "DB_PASSWORD": "open sesame", "PIN_SECRET": "1234", "LIMIT": "8000" },
        "mcpServers": { "token-counter": {
            "args": ["--api-key", "from-a-flag", "--verbose", "--token", "${TOKEN}"],
            "headers": { "Authorization": "Bearer ${TOKEN}", "X-Team": "blue" },
            "oauth": { "clientId": "public", "clientSecret": "by-its-name" },
            "bearer_token_env_var": "TOKEN",
        } },
    }) else {
        unreachable!()
    };
    let mut redactor = Redactor::default();
    let mut removed = Vec::new();
    redactor.strip(&mut table, &mut removed);
    let expected = json!({
        "env": { "LIMIT": "8000" },
        "mcpServers": { "token-counter": {
            "args": ["--api-key", REMOVED, "--verbose", "--token", "${TOKEN}"],
            "headers": { "Authorization": "Bearer ${TOKEN}" },
            "oauth": { "clientId": "public" },
            "bearer_token_env_var": "TOKEN",
        } },
    });
    assert_eq!(Value::Object(table), expected);
    removed.sort();
    assert_eq!(
        removed.join(" "),
        "--api-key DB DB_PASSWORD PIN_SECRET X-Team apiKeyHelper clientSecret"
    );
    let mut text = String::from("anything: open sesame, from-a-flag, by-its-name");
    redactor.scrub(&mut text, TextKind::Prose);
    assert_eq!(text, format!("anything: {REMOVED}, {REMOVED}, {REMOVED}"));
}

#[test]
fn strips_numbers_and_lists() {
    let Value::Object(mut table) = json!({
        "password": 1234,
        "api_key": ["hunter"],
        "token": ["${TOKEN}"],
        "cost_per_token": 2,
    }) else {
        unreachable!()
    };
    Redactor::default().strip(&mut table, &mut Vec::new());
    let expected = json!({ "token": ["${TOKEN}"], "cost_per_token": 2 });
    assert_eq!(Value::Object(table), expected);
}

#[test]
fn secret_names() {
    for name in "GH_TOKEN apiKey X-Api-Key --password PGPASSWORD api_key authToken".split(' ') {
        assert!(is_secret_name(name), "{name}");
    }
    for name in "key PWD hotkey compat MAX_TOKENS SSH_AUTH_SOCK tokenizer é-é".split(' ') {
        assert!(!is_secret_name(name), "{name}");
    }
}

#[test]
fn remembers_random_env_values() {
    let mut text = String::from("madeUp12madeUp34madeUp56");
    let mut table = Table::from_iter([("env".into(), json!({ "ACME_KEY_PROD": text }))]);
    let mut redactor = Redactor::default();
    redactor.strip(&mut table, &mut Vec::new());
    redactor.scrub(&mut text, TextKind::Prose);
    assert_eq!(text, REMOVED);
}
