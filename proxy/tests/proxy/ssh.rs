//! The SSH agent filter, with a client that sends what OpenSSH never would.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use belljar_proxy::{Config, Error};
use ring::signature::{Ed25519KeyPair, KeyPair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use crate::rig::Rig;

const POLICY: &str = "network.allow = ['git.test:22']";
const SUCCESS: u8 = 6;

/// Encodes each part as an SSH string: a 32-bit length, then the bytes.
fn strings(parts: &[&[u8]]) -> Vec<u8> {
    let encode = |part: &&[u8]| [&u32::try_from(part.len()).unwrap().to_be_bytes(), *part].concat();
    parts.iter().flat_map(encode).collect()
}

/// Returns the key pair with this number, and its public key in SSH's format.
fn host_key(seed: u8) -> (Ed25519KeyPair, Vec<u8>) {
    let pair = Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap();
    let blob = strings(&[b"ssh-ed25519", pair.public_key().as_ref()]);
    (pair, blob)
}

/// Returns a `session-bind` request that presents the key `shown`, and is signed by the key
/// `signer`.
fn bind(shown: u8, signer: u8, session: &[u8], forwarded: u8) -> Vec<u8> {
    let signature = strings(&[b"ssh-ed25519", host_key(signer).0.sign(session).as_ref()]);
    let fields = strings(&[
        b"session-bind@openssh.com",
        &host_key(shown).1,
        session,
        &signature,
    ]);
    [&[27], &fields[..], &[forwarded]].concat()
}

/// Returns a request to sign `data`.
fn sign(data: &[u8]) -> Vec<u8> {
    [&[13], &strings(&[b"key", data])[..], &[0; 4]].concat()
}

/// Returns a request to sign a login to `session`.
fn login(session: &[u8]) -> Vec<u8> {
    let request = strings(&[b"git", b"ssh-connection", b"publickey"]);
    sign(
        &[
            &strings(&[session]),
            &[50][..],
            &request,
            &[1],
            &strings(&[b"ssh-ed25519", b"key"]),
        ]
        .concat(),
    )
}

/// Puts `git.test` (key 1) and `other.test` (key 2) in `known_hosts`, and allows the agent for the
/// first.
fn configure(config: &mut Config) {
    let dir = config.audit_log.with_file_name(".ssh");
    std::fs::create_dir(&dir).unwrap();
    let [git, other] = [1, 2].map(|seed| BASE64_STANDARD.encode(host_key(seed).1));
    std::fs::write(
        dir.join("known_hosts"),
        format!("git.test ssh-ed25519 {git}\nother.test ssh-ed25519 {other}\n"),
    )
    .unwrap();
    config.env.insert(
        "SSH_AUTH_SOCK".into(),
        dir.join("agent").display().to_string(),
    );
    config.ssh_hosts = vec!["git.test".parse().unwrap()];
}

#[tokio::test]
async fn only_allowed_logins_are_signed() {
    let rig = Rig::with(POLICY, 1, configure).await;
    let agent = UnixListener::bind(rig.dir.path().join(".ssh/agent")).unwrap();
    let reached = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&reached);
    tokio::spawn(async move {
        let (mut stream, _) = agent.accept().await.unwrap();
        while let Ok(len) = stream.read_u32().await {
            stream.read_exact(&mut vec![0; len as usize]).await.unwrap();
            count.fetch_add(1, SeqCst);
            stream.write_all(&strings(&[&[SUCCESS]])).await.unwrap();
        }
    });
    let (mut guest, theirs) = tokio::io::duplex(4096);
    let proxy = rig.proxy.clone();
    tokio::spawn(async move { proxy.serve_ssh_agent(theirs).await });

    let steps = [
        ("listing keys", vec![11], true),
        ("removing all keys", vec![19], false),
        ("a login with no session", login(b"A"), false),
        ("another known host", bind(2, 2, b"A", 0), false),
        ("a forged session", bind(1, 2, b"A", 0), false),
        ("a forwarded agent", bind(1, 1, b"A", 1), false),
        ("a login after those", login(b"A"), false),
        ("the named host", bind(1, 1, b"A", 0), true),
        ("a login to another session", login(b"B"), false),
        ("a signature on a commit", sign(b"SSHSIG and so on"), false),
        ("a login to that session", login(b"A"), true),
    ];
    for (what, message, passes) in steps {
        let before = reached.load(SeqCst);
        guest.write_all(&strings(&[&message])).await.unwrap();
        assert_eq!(guest.read_u32().await.unwrap(), 1);
        assert_eq!(guest.read_u8().await.unwrap() == SUCCESS, passes, "{what}");
        assert_eq!(reached.load(SeqCst) > before, passes, "{what}");
    }
    guest.write_u32(u32::MAX).await.unwrap();
    assert!(guest.read_u8().await.is_err());
    assert!(!rig.file("/etc/ssh/ssh_known_hosts2").contains("other.test"));
}

#[tokio::test]
async fn unusable_ssh_fails_the_start() {
    type Change = fn(&mut Config);
    let cases: [(_, Change, _); 3] = [
        (
            POLICY,
            |config| drop(config.env.remove("SSH_AUTH_SOCK")),
            "SSH_AUTH_SOCK is not set",
        ),
        (
            POLICY,
            |config| drop(config.env.remove("HOME")),
            "connect to it once from the host",
        ),
        (
            "network.allow = ['git.test:22', { host = 'git.test', push = [] }]",
            |_| {},
            "only HTTP may pass",
        ),
    ];
    for (policy, change, cause) in cases {
        let started = Rig::try_with(policy, 1, |config| {
            configure(config);
            change(config);
        });
        let Err(Error::Ssh { reason, .. }) = started.await else {
            panic!("started without: {cause}")
        };
        assert!(reason.contains(cause), "{reason}");
    }
}
