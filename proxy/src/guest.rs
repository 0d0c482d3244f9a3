//! The environment variables and files that make the guest's programs work with the proxy.

/// A file to write into the guest before its command starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestFile {
    /// An absolute path, or one that starts with `~/` for the home of the guest's user.
    pub path: String,
    /// The file's contents.
    pub contents: Vec<u8>,
}

/// Collects the variables and files for the guest.
#[derive(Default)]
pub(crate) struct GuestSetup {
    pub env: Vec<(String, String)>,
    pub files: Vec<GuestFile>,
}

impl GuestSetup {
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    pub fn add_file(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        self.files.push(GuestFile {
            path: path.to_owned(),
            contents: contents.into(),
        });
    }
}
