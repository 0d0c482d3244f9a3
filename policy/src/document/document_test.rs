use super::*;
use crate::MAX_FILE_BYTES;
use crate::testing::{document, resolve};

#[test]
fn errors_have_location_and_advice() {
    for (text, location, advice) in [
        ("[network]\nalow = []", "2:1", "did you mean `allow`?"),
        ("[netwrok]", "1:2", "did you mean `network`?"),
        ("zzz = 1", "1:1", "expected one of `image`"),
        (
            "network.allow = [{ host = 'é.test', method = ['GET'] }]",
            "1:37",
            "did you mean `methods`?",
        ),
        (
            "[secrets.T]\nhost = ['a.test']",
            "2:1",
            "did you mean `hosts`?",
        ),
        (
            "network.mode = 'permisive'",
            "1:16",
            "did you mean `permissive`?",
        ),
        ("network.allow = 'a.test'", "1:17", "expected a list"),
        (
            "network.allow = [\n 'a.test',\n 'a.test/v1',\n]",
            "3:2",
            "paths =",
        ),
        (
            "network.allow = [{ host = 'a.test', paths = [] }]",
            "1:18",
            "matches nothing",
        ),
        (
            "network.allow = [{ paths = ['/'] }]",
            "1:18",
            "`host` is missing",
        ),
        (
            "network.deny = [{ host = 'a.test', push = [] }]",
            "1:17",
            "a deny rule takes only",
        ),
        ("network = ['enforce']", "1:11", "expected a table"),
        ("network.presets = ['../x']", "1:20", "preset's name"),
        ("resources.memory = '512'", "1:20", "add a unit"),
        ("resources.cpus = 0", "1:18", "1 or more"),
        (
            "files.hide = ['~/.ssh']",
            "1:15",
            "relative to the workspace",
        ),
        ("[secrets.T]\nhosts = ['*']", "1:1", "sent to anyone"),
        (
            "[secrets.T]\nhosts = ['a.test']\nfile = 'a'\ncommand = ['b']",
            "1:1",
            "only one of",
        ),
        ("[secrets.T]", "1:1", "list the `hosts`"),
        ("tools = ['@3']", "1:10", "such as node"),
        ("tools = 'node'", "1:9", "expected a list"),
        ("env.A = 1.5", "1:9", "a string in quotes"),
        ("env.A.varable = 'B'", "1:7", "did you mean `variable`?"),
        ("env.A = { variable = '$B' }", "1:9", "without `$`"),
        ("env.'A=B' = 'c'", "1:13", "contain `=`"),
        ("volumes = ['data']", "1:12", "write SRC:DST"),
        ("volumes = ['a:/b:RO']", "1:12", "only `:ro` or `:rw`"),
        ("network.publish = [70000]", "1:20", "from 1 to 65535"),
        ("network.publish = ['0.0.0.0:1:1']", "1:20", "is not a port"),
        ("network.host_ports = [0]", "1:23", "from 1 to 65535"),
        ("image = 'a'\nimage = 'b'", "2:1", "duplicate"),
        ("[network]\nallow = ['a.test'", "2:18", "unclosed"),
    ] {
        let message = Document::parse("p.toml", text).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("p.toml:{location}: ")) && message.contains(advice),
            "{text}\n{message}"
        );
    }
}

#[test]
fn excerpt_is_escaped() {
    let message = Document::parse("p.toml", "\"a\\u001b]52\" = 1 # \u{9b}2J")
        .unwrap_err()
        .to_string();
    assert!(message.contains("1 | \"a"), "{message}");
    assert!(!message.contains(['\x1b', '\u{9b}']), "{message:?}");
}

/// A byte order mark, CRLF line ends and other spellings of a value do not change the policy.
#[test]
fn bom_crlf_and_loose_spellings() {
    let clean = "[resources]\nmemory = '2G'\n[network]\nmode = 'learn'\nallow = ['a.test', 'xn--bcher-kva.test']\n";
    let typed = "\u{feff}[resources]\r\nmemory = '2 GiB'\r\n[network]\r\nmode = 'Learn'\r\nallow = ['https://A.test./', 'Bücher.test',]";
    assert_eq!(resolve(document(typed)), resolve(document(clean)));
}

#[test]
fn size_and_nesting_limits() {
    let large = "#".repeat(MAX_FILE_BYTES + 1);
    assert!(
        Document::parse("p.toml", &large)
            .unwrap_err()
            .to_string()
            .contains("4 MB")
    );
    assert!(Document::parse("p.toml", &large[1..]).is_ok());
    for deep in [
        format!("setup = {}", "[".repeat(100_000)),
        format!("{}a = 1", "a.".repeat(100_000)),
    ] {
        assert!(Document::parse("p.toml", &deep).is_err());
    }
}

#[test]
fn published_schema_is_current() {
    let published = include_str!("../../../docs/policy.schema.json");
    assert!(
        published == Document::json_schema(),
        "run `belljar policy schema > docs/policy.schema.json`"
    );
}
