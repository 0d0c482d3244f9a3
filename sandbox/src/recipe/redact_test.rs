use serde_json::json;

use super::*;

/// `text` has its secrets between `«` and `»`.
#[track_caller]
fn check(kind: Text, text: &str) {
    let mut scrubbed = text.replace(['«', '»'], "");
    let expected = regex("«[^»]*»").replace_all(text, REMOVED);
    let found = Redactor::default().scrub(&mut scrubbed, kind);
    assert_eq!((&*scrubbed, found), (&*expected, text.contains('«')));
}

#[test]
fn a_secret_is_known_anywhere_by_its_shape_or_its_label() {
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
        check(Text::Prose, text);
        check(Text::Setting, text);
    }
}

#[test]
fn a_setting_gets_less_benefit_of_the_doubt() {
    for text in [
        "notify --token «hunter» --level high",
        "PGPASSWORD=«hunter» psql",
        "https://mcp.example.com/sse?key=«abc»&page=2",
        "https://mcp.example.com/s/«madeUpMadeUp12madeUpMadeUp»/mcp",
        "https://mcp.example.com/«01234567-89ab-cdef-0123-456789abcdef»",
    ] {
        check(Text::Setting, text);
        check(Text::Prose, &text.replace(['«', '»'], ""));
    }
}

#[test]
fn code_prose_references_and_pins_are_left_alone() {
    for text in [
        "token = base64decode(text)\nsecret = self.oauth2_secret_v2",
        "The password is in the vault. Token: ask your lead.",
        "use sk-learn-and-other-libraries, née scikit",
    ] {
        check(Text::Prose, text);
    }
    for text in [
        r#"curl -H "Authorization: Bearer $TOKEN" -u me:${PASSWORD} http://localhost:8080/a@b"#,
        "docker run -u 1000:1000 app@sha256:0123456789abcdef0123456789abcdef",
        "server --key-file ~/key.pem --path=compat --no-auth serve",
        "claude-sonnet-4-5-20250929",
        "ts=$(date -u +%Y-%m-%dT%H:%M:%SZ); docker run -u node:node app",
        "Bash(gh auth:*)",
    ] {
        check(Text::Setting, text);
    }
}

#[test]
fn blocks_helpers_and_named_values_go_and_are_then_known_elsewhere() {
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
    let (mut redactor, mut removed) = (Redactor::default(), Vec::new());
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
    redactor.scrub(&mut text, Text::Prose);
    assert_eq!(text, format!("anything: {REMOVED}, {REMOVED}, {REMOVED}"));
}

#[test]
fn names_are_judged_by_their_last_word() {
    for name in "GH_TOKEN apiKey X-Api-Key --password PGPASSWORD api_key authToken".split(' ') {
        assert!(is_secret_name(name), "{name}");
    }
    for name in "key PWD hotkey compat MAX_TOKENS SSH_AUTH_SOCK tokenizer é-é".split(' ') {
        assert!(!is_secret_name(name), "{name}");
    }
}

#[test]
fn a_random_value_in_a_block_is_known_elsewhere_whatever_its_name() {
    let mut text = String::from("madeUp12madeUp34madeUp56");
    let mut table = Table::from_iter([("env".into(), json!({ "ACME_KEY_PROD": text }))]);
    let mut redactor = Redactor::default();
    redactor.strip(&mut table, &mut Vec::new());
    redactor.scrub(&mut text, Text::Prose);
    assert_eq!(text, REMOVED);
}
