//! The user's git configuration in a guest, and the guest's requests to sign a commit or a tag.
//!
//! The host writes its files into [`DIR`] during the set-up, and the guest agent then puts them
//! where git looks.
//!
//! To have an object signed, the client sends its content to [`SOCKET`], shuts down its sending
//! side, and reads the reply. That is [`SIGNED`] and a signature, or [`SKIPPED`], or else the reason
//! for a refusal.

/// The guest's directory for all of these files.
pub const DIR: &str = "/run/belljar/git";

/// The file in [`DIR`] that `/etc/gitconfig` is to include.
pub const SYSTEM_CONFIG: &str = "system";
/// The file in [`DIR`] that belongs in the default user's `~/.config/git`, as do the next two.
pub const GLOBAL_CONFIG: &str = "config";
/// The user's ignore patterns.
pub const GLOBAL_IGNORE: &str = "ignore";
/// The user's attributes.
pub const GLOBAL_ATTRIBUTES: &str = "attributes";

/// The programs in [`DIR`] that ask the host for a signature, each after its `gpg.format`. They take
/// the arguments of the real programs with these names.
pub const SIGNERS: [(&str, &str); 3] =
    [("openpgp", "gpg"), ("x509", "gpgsm"), ("ssh", "ssh-keygen")];

/// The Unix socket in the guest that takes objects to sign. The guest agent relays it to the host.
pub const SOCKET: &str = "/run/belljar/git/socket";

/// Begins the reply that has a signature.
pub const SIGNED: &str = "signed\n";

/// The reply if the user does not let the host sign. The object is then stored unsigned.
pub const SKIPPED: &str = "skipped\n";
