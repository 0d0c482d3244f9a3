//! A fuzzing harness for the Dockerfile reader.

use arbitrary::{Result, Unstructured};

use super::{Dockerfile, Expander};

/// Parses arbitrary text. Checks that a mistake names a line that exists, and that CRLF line ends
/// give the same result.
pub fn dockerfile(input: &mut Unstructured<'_>) -> Result<()> {
    let text = String::from_utf8_lossy(input.bytes(input.len())?);
    let parsed = Dockerfile::parse(&text);
    if let Err(mistake) = &parsed {
        assert!((1..=text.split(['\n', '\r']).count()).contains(&mistake.line));
    }
    if !text.contains('\r') {
        assert_eq!(Dockerfile::parse(&text.replace('\n', "\r\n")), parsed);
    }
    let lookup = |name: &str| name.len().is_multiple_of(2).then(|| format!("${name} '"));
    let mut expander = Expander::new('\\');
    text.lines()
        .for_each(|line| drop(expander.expand(line, &lookup)));
    Ok(())
}
