use super::*;

const ID: &str = "1111111111111111111111111111111111111111";

/// Returns the body of a push with these commands.
fn push_body(lines: &[String]) -> Vec<u8> {
    let packets = lines.iter().flat_map(|line| packet(line.as_bytes()));
    packets.chain(*b"0000PACK").collect()
}

#[test]
fn finds_refs_at_any_split() {
    let bytes = push_body(&[
        format!("shallow {ID}\n"),
        format!("{ID} {ID} refs/heads/agent/a\0 report-status side-band-64k"),
        format!("{ID} {ID} refs/heads/main\n"),
    ]);
    for split in 0..bytes.len() - "PACK".len() {
        let mut push = Push::default();
        assert!(!push.read(&bytes[..split]).unwrap());
        assert!(push.read(&bytes).unwrap());
        assert_eq!(push.refs, ["refs/heads/agent/a", "refs/heads/main"]);
    }
}

#[test]
fn ambiguous_commands_are_refused() {
    let commands = [
        format!("{ID} {ID} refs/heads/agent/../main"),
        format!("{ID} {ID} refs/heads/agent/a\n{ID} {ID} refs/heads/main"),
        format!("{ID} {ID} refs/heads/agent/a refs/heads/main"),
        format!("{ID} {ID} HEAD"),
        format!("{ID} refs/heads/main"),
        "push-cert\0 report-status".to_owned(),
    ];
    let framings = ["0001", "0004", "+00a", "PACK"].map(Vec::from);
    for bytes in commands
        .map(|line| push_body(&[line]))
        .iter()
        .chain(&framings)
    {
        assert!(
            Push::default().read(bytes).is_err(),
            "{}",
            bytes.escape_ascii()
        );
    }
}

#[test]
fn damaged_pushes_never_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let valid = push_body(&[format!("{ID} {ID} refs/heads/a\0 report-status")]);
    for _ in 0..2000 {
        let mut bytes = valid.clone();
        bytes[random.usize(..valid.len())] = random.u8(..);
        let mut push = Push::default();
        let _ = push.read(&bytes[..random.usize(..valid.len())]);
        assert!(push.refs.iter().all(|name| is_ref_name(name)));
    }
}
