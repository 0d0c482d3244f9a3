//! Parses `.netrc` and `.pgpass`, which list hosts with their users and passwords. A password for
//! the host's own loopback gives no entry.

use super::{Entries, Entry, Unparsable, join_key, lines};
use crate::classify::is_loopback;
use crate::{pattern, slice};

/// Adds the logins and passwords of a `.netrc`, also those that are commented out.
pub(super) fn parse_netrc(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    let token = pattern!(r#""((?:[^"\\]|\\.)*)"|\S+"#);
    let mut tokens = token.captures_iter(text).map(|found| {
        let quoted = found.get(1);
        (
            quoted.unwrap_or(found.get_match()).range(),
            quoted.is_some(),
        )
    });
    let mut machine = String::new();
    while let Some((span, _)) = tokens.next() {
        let word = pattern!(r"[a-z]+$").find(slice(text, &span));
        let name = word.map_or(&[][..], |word| word.as_bytes());
        match name {
            b"default" => machine.clear(),
            b"machine" | b"login" | b"password" | b"account" => {
                let Some((value, has_escapes)) = tokens.next() else {
                    break;
                };
                if name == b"machine" {
                    machine = join_key("", &String::from_utf8_lossy(slice(text, &value)));
                } else if slice(text, &value) == b"password" && name == b"password" {
                    // A comment ended in the word, and the real keyword follows.
                    let next = tokens.next().map(|(next, _)| next).unwrap_or_default();
                    entries.push(Entry::new(&machine, name, next))?;
                } else if !is_loopback(machine.as_bytes()) {
                    entries.push(Entry {
                        has_escapes,
                        ..Entry::new(&machine, name, value)
                    })?;
                }
            }
            _ => entries.push(Entry::without_key(span))?,
        }
    }
    Ok(())
}

/// Adds the passwords of a `.pgpass`, whose lines are `host:port:database:user:password`.
pub(super) fn parse_pgpass(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    let login = pattern!(r"^((?:[^:\\]|\\.)*):(?:(?:[^:\\]|\\.)*:){3}");
    for line in lines(text) {
        let bytes = slice(text, &line);
        if let Some(found) = login.captures(bytes) {
            let host = found.get(1).map_or(&[][..], |host| host.as_bytes());
            if !is_loopback(host) {
                let password = line.start + found.get_match().end()..line.end;
                let host = join_key("", &String::from_utf8_lossy(host));
                entries.push(Entry::new(&host, b"password", password))?;
            }
        } else if bytes.starts_with(b"#") {
            entries.push_comment(text, line)?;
        } else if !bytes.trim_ascii().is_empty() {
            return Err(Unparsable::at(text, line.start));
        }
    }
    Ok(())
}
