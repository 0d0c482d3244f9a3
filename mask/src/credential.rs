//! The masked values that a program could send to a server.

/// A shorter placeholder could occur in a header by chance.
const MIN_PLACEHOLDER_BYTES: usize = 8;

/// A masked value that fits in a header. It has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    /// The value's key, spelled as a variable's name.
    pub name: String,
    /// What the guest has in place of the value.
    pub placeholder: String,
    /// The real value, as a program would read it from the file.
    pub value: String,
}

impl Credential {
    /// Returns whether `text` has the placeholder in it.
    pub fn is_in(&self, text: &str) -> bool {
        self.placeholder.len() >= MIN_PLACEHOLDER_BYTES && text.contains(&self.placeholder)
    }
}

/// The values of one sandbox's masked files, as the proxy needs them.
pub trait MaskedValues: Send + Sync {
    /// Returns the values whose placeholders are in `text`. Reads no file.
    fn in_text(&self, text: &str) -> Vec<Credential>;

    /// Returns the values named `key`, after reading their files again if those have changed.
    fn current(&self, key: &str) -> Vec<Credential>;

    /// Like [`current`](Self::current), but searches every directory if no such value is known yet.
    fn search(&self, key: &str) -> Vec<Credential>;
}
