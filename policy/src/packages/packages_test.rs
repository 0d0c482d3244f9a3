use super::*;
use crate::{Document, Layer, Layers, NetworkRules, Policy, RequestPath, Verdict};

fn path(text: &str) -> RequestPath {
    text.parse().unwrap()
}

/// Returns the downloads in `body`, and asserts that they do not depend on the chunk size.
fn scan(kind: IndexKind, request_path: &str, content_type: &str, body: &str) -> Vec<String> {
    let scan_in_chunks = |size| -> Vec<String> {
        let mut scanner = LinkScanner::new(kind, &path(request_path), content_type).unwrap();
        let found = body
            .as_bytes()
            .chunks(size)
            .flat_map(|chunk| scanner.feed(chunk));
        found
            .map(|found| format!("{}:{}{}", found.host, found.port, found.paths))
            .collect()
    };
    let whole = scan_in_chunks(body.len());
    for size in 1..8 {
        assert_eq!(scan_in_chunks(size), whole, "chunks of {size}");
    }
    whole
}

#[test]
fn npm_ignores_author_fields() {
    let body = r#"{"readme": "\"tarball\":\"https://evil.test/a/b\"", "dist": {"tarball": "https://evil.test/a/b"},
        "versions": {"1.0.0": {"x": {"dist": {"tarball": "https://evil.test/a/b"}},
        "dist": {"tarball": "https:\/\/files.test\/npm\/a-1.0.0.tgz"}}}}"#;
    assert_eq!(
        scan(IndexKind::Npm, "/a", "application/json", body),
        ["files.test:443/npm/**"]
    );
}

#[test]
fn pip_html_and_json() {
    let html = r#"<!DOCTYPE html><link href="https://evil.test/a/b">
        <a data-yanked="see href=https://evil.test/a/b &lt;a" href="http://files.test:8080/p/a.whl#sha256=0">a</a>
        <A HREF='../local.whl'>b</A>"#;
    assert_eq!(
        scan(IndexKind::Pip, "/simple/a/", "text/html", html),
        ["files.test:8080/p/**"]
    );
    let json =
        r#"{"url": "https://evil.test/a/b", "files": [{"url": "https://files.test/a.whl"}]}"#;
    assert_eq!(
        scan(
            IndexKind::Pip,
            "/simple/a/",
            "application/vnd.pypi.simple.v1+json",
            json
        ),
        ["files.test:443/*"]
    );
}

#[test]
fn cargo_dl_templates() {
    for (dl, expected) in [
        ("https://files.test/crates", "files.test:443/crates/**"),
        ("https://files.test", "files.test:443/**"),
        (
            "https://files.test/c-{crate}/{version}",
            "files.test:443/**",
        ),
        (
            "https://files.test/dl/{crate}.crate",
            "files.test:443/dl/**",
        ),
    ] {
        let body = format!(r#"{{"api": "https://api.test/a/b", "dl": "{dl}"}}"#);
        assert_eq!(
            scan(IndexKind::Cargo, "/config.json", "", &body),
            [expected]
        );
    }
}

#[test]
fn dnf_mirror_lists() {
    let metalink = r#"<metalink xmlns="http://evil.test/a/b">
        <url protocol="rsync" preference="100">rsync://one.test/linux/repomd.xml</url>
        <url protocol="https" preference="99" >https://two.test/pub/linux/repomd.xml</url>
        </metalink>"#;
    assert_eq!(
        scan(IndexKind::Dnf, "/metalink", "", metalink),
        ["two.test:443/pub/**"]
    );
    let list = "# see http://evil.test/a/b\r\nhttp://three.test/linux/9/\r\n";
    assert_eq!(
        scan(IndexKind::Dnf, "/mirrorlist", "", list),
        ["three.test:80/linux/**"]
    );
}

#[test]
fn scan_stops_on_bad_token() {
    let link = r#""versions": {"1": {"dist": {"tarball": "https://files.test/a/b"}}}}"#;
    for start in [
        "{]".to_owned(),
        format!(r#"{{"readme": "{}","#, "a".repeat(2 << 20)),
    ] {
        let mut scanner = LinkScanner::new(IndexKind::Npm, &path("/a"), "").unwrap();
        assert_eq!(
            [
                scanner.feed(start.as_bytes()),
                scanner.feed(link.as_bytes())
            ],
            [[], []]
        );
    }
}

/// A listed download allows only reads under its own directory, and never overrides a deny rule.
#[test]
fn download_rule_limits() {
    let mut mirrors = Mirrors::default();
    let for_guest = mirrors.add(
        IndexKind::Pip,
        &"https://u:p@index.test/simple/".parse().unwrap(),
    );
    assert_eq!(for_guest.unwrap().as_str(), "https://index.test/simple/");
    let flags = Document::parse(
        "f",
        "network = { presets = ['packages'], deny = ['denied.test'] }",
    );
    let layers = Layers {
        flags: flags.unwrap(),
        mirrors,
        ..Layers::default()
    };
    let mut rules = NetworkRules::new(&Policy::resolve(&layers).unwrap().0);
    for link in [
        "https://files.test/ours/a.whl",
        "https://denied.test/ours/a.whl",
    ] {
        rules.add_download(Download::from_link(link).unwrap(), &Layer::Flags.into());
    }
    let index_if_allowed = |host: &str, method, request_path| match rules.request(
        &host.parse().unwrap(),
        443,
        method,
        &path(request_path),
    ) {
        Verdict::Allow(allowed) => Some(allowed.index),
        _ => None,
    };
    assert_eq!(
        index_if_allowed("index.test", "GET", "/simple/a/"),
        Some(Some(IndexKind::Pip))
    );
    assert_eq!(
        index_if_allowed("index.test", "GET", "/project/a/"),
        Some(None)
    );
    assert_eq!(index_if_allowed("index.test", "POST", "/simple/a/"), None);
    assert_eq!(
        index_if_allowed("files.test", "HEAD", "/ours/b.whl"),
        Some(Some(IndexKind::Redirects))
    );
    assert_eq!(index_if_allowed("files.test", "PUT", "/ours/b.whl"), None);
    assert_eq!(index_if_allowed("files.test", "GET", "/theirs/b.whl"), None);
    assert_eq!(index_if_allowed("denied.test", "GET", "/ours/a.whl"), None);
}

/// A download cannot have a private address, and may redirect only once.
#[test]
fn download_redirect_chain() {
    let mut rules = NetworkRules::new(&Policy::default());
    let mut origin = Layer::Flags.into();
    for (host, index) in [
        ("first.test", Some(IndexKind::Redirects)),
        ("second.test", None),
    ] {
        rules.add_download(
            Download::from_link(&format!("https://{host}/a/b")).unwrap(),
            &origin,
        );
        let Verdict::Allow(allowed) =
            rules.request(&host.parse().unwrap(), 443, "GET", &path("/a/b"))
        else {
            panic!("{host}")
        };
        assert_eq!((allowed.exact, allowed.index), (false, index));
        origin = allowed.rule.origin;
    }
}
