//! The few messages of the SSH agent protocol that may pass, and host key signatures.

use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};

pub(super) const FAILURE: u8 = 5;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
const USERAUTH_REQUEST: u8 = 50;

/// The kinds of host key whose signatures can be checked.
pub(super) const KEY_TYPES: [&str; 4] = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ssh-rsa",
];

pub(super) enum Request<'a> {
    ListKeys,
    Bind(Bind<'a>),
    SignLogin { session_id: &'a [u8] },
}

pub(super) struct Bind<'a> {
    pub host_key: &'a [u8],
    pub session_id: &'a [u8],
    signature: &'a [u8],
    pub forwarded: bool,
}

/// Reads the types of RFC 4251, section 5.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()? as usize;
        self.0.split_off(..len)
    }

    /// A positive `mpint`, without its leading zeros.
    fn number(&mut self) -> Option<&'a [u8]> {
        let digits = self.string()?;
        digits.get(digits.iter().position(|&digit| digit != 0)?..)
    }

    fn end<T>(&self, parsed: T) -> Option<T> {
        self.0.is_empty().then_some(parsed)
    }
}

impl<'a> Request<'a> {
    /// `None` for everything else: adding and removing keys, locking, loading a provider, and
    /// signing what is not a login.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut fields = Reader(message);
        let request = match fields.byte()? {
            REQUEST_IDENTITIES => Self::ListKeys,
            SIGN_REQUEST => {
                let (_key, data, _flags) = (fields.string()?, fields.string()?, fields.u32()?);
                Self::SignLogin {
                    session_id: login_session(data)?,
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

/// The session that `data` logs in to, if it is a login (RFC 4252, section 7).
fn login_session(data: &[u8]) -> Option<&[u8]> {
    let mut fields = Reader(data);
    let (session_id, kind) = (fields.string()?, fields.byte()?);
    let (_user, service, method) = (fields.string()?, fields.string()?, fields.string()?);
    let (_signed, _algorithm, _key) = (fields.byte()?, fields.string()?, fields.string()?);
    match method {
        b"publickey" => {}
        b"publickey-hostbound-v00@openssh.com" => drop(fields.string()?),
        _ => return None,
    }
    fields
        .end(session_id)
        .filter(|_| kind == USERAUTH_REQUEST && service == b"ssh-connection")
}

impl Bind<'_> {
    pub fn is_signed_by_host(&self) -> bool {
        verify(self.host_key, self.session_id, self.signature).is_some()
    }
}

/// RFC 8709 for Ed25519, RFC 5656 for ECDSA, RFC 8332 for RSA.
fn verify(key: &[u8], message: &[u8], signed: &[u8]) -> Option<()> {
    let (mut key, mut signed) = (Reader(key), Reader(signed));
    let (key_type, algorithm, signed) = (key.string()?, signed.string()?, signed.string()?);
    let ecdsa = |mut key: Reader<'_>,
                 algorithm: &'static signature::EcdsaVerificationAlgorithm,
                 width: usize| {
        let (_curve, point) = (key.string()?, key.string()?);
        let mut numbers = Reader(signed);
        let mut fixed = Vec::new();
        for number in [numbers.number()?, numbers.number()?] {
            fixed.extend(std::iter::repeat_n(&0, width.checked_sub(number.len())?).chain(number));
        }
        UnparsedPublicKey::new(algorithm, point)
            .verify(message, &fixed)
            .ok()
    };
    let rsa = |mut key: Reader<'_>, parameters| {
        let (e, n) = (key.number()?, key.number()?);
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
