//! The parsers of masked files, and the merge of a guest's edit.

use arbitrary::{Result, Unstructured};
use belljar_mask::{Format, Masked, Merge};

const FORMATS: [Format; 11] = [
    Format::Dotenv,
    Format::Script,
    Format::Settings,
    Format::Json,
    Format::Toml,
    Format::Netrc,
    Format::Pgpass,
    Format::Key,
    Format::Pem,
    Format::GitConfig,
    Format::GitLog,
];
const SECRET: &str = "hunter22 hunter33";

fn has_secret(text: &[u8]) -> bool {
    let mut windows = text.windows(SECRET.len());
    windows.any(|window| window == SECRET.as_bytes())
}

fn masked(format: Format, text: &[u8]) -> Option<Masked> {
    Masked::new(format, text.into(), b"seed", |_, _| false).ok()
}

/// Masks the input in every format. Then merges it, as a guest's edit, into a file with a secret. In
/// the edit, `%` stands for the secret's placeholder.
pub fn mask(input: &mut Unstructured<'_>) -> Result<()> {
    let text = input.bytes(input.len())?;
    for format in FORMATS {
        if let Some(masked) = masked(format, text) {
            assert_eq!(masked.text().len(), text.len());
            masked.credentials().for_each(drop);
            let Merge::Clean(unchanged) = masked.merge(masked.text(), masked.text(), |_| false)
            else {
                panic!("a file that the guest left alone does not merge");
            };
            assert!(unchanged.real == text, "{format:?}");
        }
    }
    if has_secret(text) {
        return Ok(());
    }

    for format in [Format::Dotenv, Format::Script, Format::Settings] {
        let host = masked(format, format!("API_KEY=\"{SECRET}\"\n").as_bytes());
        let host = host.expect("a valid file");
        let placeholder = host.placeholders().next().expect("a masked value");
        let edit = Vec::from_iter(text.split(|&byte| byte == b'%')).join(placeholder);
        let (merged, is_clean) = match host.merge(host.text(), &edit, |it| it == placeholder) {
            Merge::Clean(merged) => (merged, true),
            Merge::NeedsForce(_, merged) => (merged, false),
            Merge::Refused(_) => continue,
        };
        assert!(!is_clean || has_secret(&merged.real), "the value is lost");
        assert!(!has_secret(&merged.shown), "a patch shows the value");
        let next = masked(format, &merged.real);
        assert!(
            next.is_none_or(|it| !has_secret(it.text())),
            "the mask is lifted"
        );
    }
    Ok(())
}
