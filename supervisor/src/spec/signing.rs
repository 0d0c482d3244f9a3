//! What the host does when git in the guest wants a commit or a tag signed.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The answer to the guest's requests for a signature.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signing {
    /// The guest's git is not set up to ask.
    #[default]
    Off,
    /// The object stays unsigned, and the user is told.
    Skip,
    /// The host signs it.
    Host(Signer),
}

/// The host's program and key. The guest can choose neither.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signer {
    /// An absolute path, or a name to look up in `PATH`.
    pub program: OsString,
    /// The key, whose kind decides the program's arguments.
    pub key: SigningKey,
}

/// Names a key. No variant holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SigningKey {
    /// A key id or a user id, for `gpg` or `gpgsm`.
    Gpg(String),
    /// The absolute path of an SSH key, private or public.
    SshFile(OsString),
    /// The text of a public SSH key, whose private key is in the agent.
    SshPublic(String),
}
