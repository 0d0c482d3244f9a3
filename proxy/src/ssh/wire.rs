//! Parses the SSH agent requests that the proxy forwards, and verifies servers' signatures.

use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};

// Message type numbers. The first four are the SSH agent protocol's, and the last is from RFC 4252.
pub(super) const FAILURE: u8 = 5;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
const USERAUTH_REQUEST: u8 = 50;

/// The types of server key whose signatures the proxy can verify.
pub(super) const KEY_TYPES: [&str; 4] = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ssh-rsa",
];

/// A request that the proxy may forward to the host's SSH agent.
pub(super) enum Request<'a> {
    ListKeys,
    /// Tells the agent which server the client has reached.
    Bind(Bind<'a>),
    SignLogin {
        session_id: &'a [u8],
    },
}

/// The fields of a `session-bind@openssh.com` request.
pub(super) struct Bind<'a> {
    pub host_key: &'a [u8],
    pub session_id: &'a [u8],
    signature: &'a [u8],
    /// Whether the client is forwarding the agent to the server, and not logging in to it.
    pub forwarded: bool,
}

/// Reads the data types of RFC 4251, section 5. Each method returns `None` if the input is too
/// short.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    /// Reads a 32-bit length, and returns that many bytes.
    fn string(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()? as usize;
        self.0.split_off(..len)
    }

    /// Reads a positive big integer (`mpint`), and returns its bytes without leading zeros. Returns
    /// `None` for zero.
    fn number(&mut self) -> Option<&'a [u8]> {
        let digits = self.string()?;
        digits.get(digits.iter().position(|&digit| digit != 0)?..)
    }

    /// Returns `parsed` if all of the input has been read.
    fn end<T>(&self, parsed: T) -> Option<T> {
        self.0.is_empty().then_some(parsed)
    }
}

impl<'a> Request<'a> {
    /// Parses a message without its length prefix. Returns `None` for a malformed message and for
    /// every other request: adding and removing keys, locking, loading a provider, and signing
    /// anything but a login.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut fields = Reader(message);
        let request = match fields.byte()? {
            REQUEST_IDENTITIES => Self::ListKeys,
            SIGN_REQUEST => {
                let _key = fields.string()?;
                let data = fields.string()?;
                let _flags = fields.u32()?;
                Self::SignLogin {
                    session_id: login_session_id(data)?,
                }
            }
            EXTENSION if fields.string()? == b"session-bind@openssh.com" => Self::Bind(Bind {
                host_key: fields.string()?,
                session_id: fields.string()?,
                signature: fields.string()?,
                forwarded: fields.byte()? != 0,
            }),
            _ => return None,
        };
        fields.end(request)
    }
}

/// Returns the session id in `data`, if `data` is a login request (RFC 4252, section 7).
fn login_session_id(data: &[u8]) -> Option<&[u8]> {
    let mut fields = Reader(data);
    let session_id = fields.string()?;
    let message_type = fields.byte()?;
    let _user = fields.string()?;
    let service = fields.string()?;
    let method = fields.string()?;
    let _has_signature = fields.byte()?;
    let _algorithm = fields.string()?;
    let _key = fields.string()?;
    match method {
        b"publickey" => {}
        b"publickey-hostbound-v00@openssh.com" => {
            let _host_key = fields.string()?;
        }
        _ => return None,
    }

    if message_type != USERAUTH_REQUEST || service != b"ssh-connection" {
        return None;
    }
    fields.end(session_id)
}

impl Bind<'_> {
    /// Returns whether `host_key` has signed the session id.
    pub fn is_signed_by_host(&self) -> bool {
        verify(self.host_key, self.session_id, self.signature).is_some()
    }
}

/// Returns `Some` if `signature_blob` is a valid signature of `message` by `key_blob`.
///
/// The formats are in RFC 8709 for Ed25519, RFC 5656 for ECDSA and RFC 8332 for RSA.
fn verify(key_blob: &[u8], message: &[u8], signature_blob: &[u8]) -> Option<()> {
    let mut key = Reader(key_blob);
    let key_type = key.string()?;
    let mut signature_fields = Reader(signature_blob);
    let algorithm = signature_fields.string()?;
    let signed = signature_fields.string()?;

    let ecdsa = |mut key: Reader<'_>,
                 algorithm: &'static signature::EcdsaVerificationAlgorithm,
                 width: usize| {
        let _curve = key.string()?;
        let point = key.string()?;
        // ring takes the signature's two numbers padded with zeros to a fixed width.
        let mut numbers = Reader(signed);
        let mut fixed = Vec::new();
        for number in [numbers.number()?, numbers.number()?] {
            let padding = width.checked_sub(number.len())?;
            fixed.extend(std::iter::repeat_n(0, padding));
            fixed.extend_from_slice(number);
        }
        UnparsedPublicKey::new(algorithm, point)
            .verify(message, &fixed)
            .ok()
    };
    let rsa = |mut key: Reader<'_>, parameters| {
        let e = key.number()?;
        let n = key.number()?;
        RsaPublicKeyComponents { n, e }
            .verify(parameters, message, signed)
            .ok()
    };

    match (key_type, algorithm) {
        (b"ssh-ed25519", b"ssh-ed25519") => {
            UnparsedPublicKey::new(&signature::ED25519, key.string()?)
                .verify(message, signed)
                .ok()
        }
        (b"ecdsa-sha2-nistp256", b"ecdsa-sha2-nistp256") => {
            ecdsa(key, &signature::ECDSA_P256_SHA256_FIXED, 32)
        }
        (b"ecdsa-sha2-nistp384", b"ecdsa-sha2-nistp384") => {
            ecdsa(key, &signature::ECDSA_P384_SHA384_FIXED, 48)
        }
        (b"ssh-rsa", b"rsa-sha2-256") => rsa(key, &signature::RSA_PKCS1_2048_8192_SHA256),
        (b"ssh-rsa", b"rsa-sha2-512") => rsa(key, &signature::RSA_PKCS1_2048_8192_SHA512),
        _ => None,
    }
}
