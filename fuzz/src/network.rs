//! Fuzzes the proxy's own parsers. Git pushes have a separate harness.

use arbitrary::{Result, Unstructured};
use belljar_policy::packages::{IndexKind, LinkScanner};
use belljar_policy::{HostName, RequestPath};
use belljar_proxy::fuzz::{responses, ssh_request};
use belljar_sandbox::desktop::Request;

/// Runs the parser that the first byte selects: responses, ssh agent requests, package indexes, or
/// host names and paths.
pub fn network(input: &mut Unstructured<'_>) -> Result<()> {
    let choice = input.bytes(1)?[0] % 4;
    if choice == 0 {
        return responses(input);
    }
    let bytes = input.bytes(input.len())?;
    match choice {
        1 => ssh_request(bytes),
        2 => scan_package_index(bytes),
        _ => parse_names(&String::from_utf8_lossy(bytes)),
    }
    Ok(())
}

/// Feeds `bytes` to each kind of package index scanner, in small chunks.
fn scan_package_index(bytes: &[u8]) {
    let path = RequestPath::parse("/config.json").unwrap();
    for (kind, content_type) in [
        (IndexKind::Npm, "json"),
        (IndexKind::Cargo, "json"),
        (IndexKind::Pip, "json"),
        (IndexKind::Pip, "html"),
        (IndexKind::Dnf, "xml"),
    ] {
        let mut scanner = LinkScanner::new(kind, &path, content_type).unwrap();
        let found = bytes.chunks(9).flat_map(|piece| scanner.feed(piece));
        assert!(found.count() <= bytes.len());
    }
}

/// Parses `text` as a host name, a request path and a URL to open. Checks that each canonical form
/// is safe, and that a name or a path parses back to itself.
fn parse_names(text: &str) {
    if let Ok(name) = text.parse::<HostName>() {
        assert_eq!(name.bracketed().parse::<HostName>().unwrap(), name);
        let is_plain = |c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_' | '.' | ':');
        assert!(name.as_str().chars().all(is_plain), "{name:?}");
    }
    if let Ok(path) = RequestPath::parse(text) {
        assert_eq!(RequestPath::parse(path.as_str()).unwrap(), path);
        assert!(
            !path.as_str().split('/').any(|segment| segment == ".."),
            "{path:?}"
        );
    }
    if let Ok(request) = Request::open(text.as_bytes()) {
        assert!(!request.headline().contains(char::is_control));
    }
}
