//! The sandbox's own certificate authority (CA). The guest trusts it, so the proxy can pose as any
//! server and read the guest's HTTPS. The CA's key exists only in this process's memory.

use std::sync::Arc;

use jiff::tz::Offset;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, SerialNumber,
};
use ring::rand::SystemRandom;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::NoServerSessionStorage;

use crate::http::{ALPN_HTTP1, ALPN_HTTP2};
use crate::target::Target;
use crate::{BoxError, tls_provider};

const DAY: std::time::Duration = std::time::Duration::from_hours(24);
/// Ten years, so that the root certificate outlasts any run.
const AUTHORITY_DAYS: u32 = 3650;
/// Browsers refuse a server certificate that is valid for more than 200 days.
const SERVER_DAYS: u32 = 90;

pub(crate) struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pem: String,
    /// All server certificates share this key, so a new name costs only a signature.
    server_key: KeyPair,
}

impl CertificateAuthority {
    /// Generates a new root certificate with its key, and the key for the server certificates.
    pub fn new() -> Result<Self, BoxError> {
        let mut params = params(Vec::new(), "belljar sandbox CA", AUTHORITY_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        Ok(Self {
            pem: issuer.pem(),
            issuer,
            server_key: KeyPair::generate()?,
        })
    }

    /// Returns the root certificate, as PEM.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Returns a certificate for `target`, with the extensions that strict verifiers require.
    fn issue(&self, target: &Target) -> Result<rcgen::Certificate, BoxError> {
        let name = target.server_name()?.to_str().into_owned();
        // A common name holds at most 64 characters, and clients check the subject alternative name
        // instead.
        let mut params = params(vec![name], "belljar proxy", SERVER_DAYS)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.server_key, &self.issuer)?)
    }

    /// Returns the TLS configuration with which the proxy poses as `target` to the guest. Each call
    /// issues a new certificate. Both HTTP versions are offered, and `prefer_http2` picks one for a
    /// client that speaks both.
    pub fn server_config(
        &self,
        target: &Target,
        prefer_http2: bool,
    ) -> Result<Arc<ServerConfig>, BoxError> {
        let key = PrivatePkcs8KeyDer::from(self.server_key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.issue(target)?.der().clone()], key.into())?;

        config.alpn_protocols = vec![ALPN_HTTP2.into(), ALPN_HTTP1.into(), b"http/1.0".into()];
        if !prefer_http2 {
            config.alpn_protocols.swap(0, 1);
        }
        // This configuration serves one connection, so sessions cannot be resumed.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

/// Returns the parameters of a certificate for `names`, with a random serial number. It is valid
/// from 30 days ago until `days` days from now.
fn params(names: Vec<String>, common_name: &str, days: u32) -> Result<CertificateParams, BoxError> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    // rcgen would derive the serial from the key, and NSS refuses a serial that it has seen before.
    let serial = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
    let serial = serial.map_err(|_| "the system has no randomness")?.expose();
    params.serial_number = Some(SerialNumber::from_slice(&serial));

    let today = Offset::UTC.to_datetime(jiff::Timestamp::now());
    let today = rcgen::date_time_ymd(
        today.year().into(),
        today.month().unsigned_abs(),
        today.day().unsigned_abs(),
    );
    // Backdate the certificate, since the guest's clock lags for a while after the host has slept.
    params.not_before = today - DAY * 30;
    params.not_after = today + DAY * days;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn strict_openssl_accepts_chain() {
        let dir = tempfile::tempdir().unwrap();
        let authority = CertificateAuthority::new().unwrap();
        std::fs::write(dir.path().join("ca.pem"), authority.pem()).unwrap();
        let long = format!("{0}.{0}.test", "a".repeat(60));
        for (host, check) in [
            ("api.test", "-verify_hostname"),
            (&long, "-verify_hostname"),
            ("192.0.2.1", "-verify_ip"),
            ("2001:db8::1", "-verify_ip"),
        ] {
            let target = Target {
                host: host.parse().unwrap(),
                port: 443,
            };
            std::fs::write(
                dir.path().join("server.pem"),
                authority.issue(&target).unwrap().pem(),
            )
            .unwrap();
            let output = Command::new("openssl")
                .args([
                    "verify",
                    "-x509_strict",
                    "-purpose",
                    "sslserver",
                    check,
                    host,
                ])
                .args(["-CAfile", "ca.pem", "server.pem"])
                .current_dir(&dir)
                .output()
                .expect("this test needs openssl");
            assert!(output.status.success(), "{host}: {output:?}");
        }
    }
}
