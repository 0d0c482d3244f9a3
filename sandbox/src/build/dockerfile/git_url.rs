//! A git repository as the source of an `ADD`.

/// The parts of `REMOTE[#REF[:DIRECTORY]]`. A part that is not given is empty.
#[derive(Debug)]
pub(in crate::build) struct GitUrl<'a> {
    pub remote: &'a str,
    pub reference: &'a str,
    pub directory: &'a str,
}

impl<'a> GitUrl<'a> {
    /// Returns `None` if `source` is not a git repository. Fails if it is one that cannot be fetched.
    pub fn parse(source: &'a str) -> Result<Option<Self>, &'static str> {
        let starts_with = |starts: &[&str]| starts.iter().any(|start| source.starts_with(start));
        if starts_with(&["git@", "git://", "ssh://"]) {
            return Err("ADD fetches a git repository only over HTTP. Use its https:// URL");
        }
        let (remote, fragment) = source.split_once('#').unwrap_or((source, ""));
        let (address, query) = remote.split_once('?').unwrap_or((remote, ""));
        if !starts_with(&["http://", "https://"]) || !address.ends_with(".git") {
            return Ok(None);
        }
        if !query.is_empty() {
            return Err("a query in a git URL is not supported. End it with #REF:DIRECTORY");
        }
        let (reference, directory) = fragment.split_once(':').unwrap_or((fragment, ""));
        Ok(Some(Self {
            remote,
            reference,
            directory,
        }))
    }
}
