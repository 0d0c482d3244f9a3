//! The value of a `RUN --mount`.

use super::{Expander, abridged};

/// The options of one `--mount`. Their values still have their variables.
#[derive(Debug, PartialEq)]
pub(in crate::build) struct MountOptions(Vec<(String, String)>);

/// What a mount shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::build) enum MountKind {
    /// Files of the context, a stage or an image.
    #[default]
    Bind,
    /// A directory that later steps and builds get again.
    Cache,
    Tmpfs,
    Secret,
    Ssh,
}

/// A mount, with its variables replaced. Text that is not given is empty, and an empty target is the
/// working directory.
///
/// The `Debug` output is part of a cache key.
#[derive(Debug, Default)]
pub(in crate::build) struct Mount {
    pub kind: MountKind,
    pub source: String,
    pub target: String,
    pub id: String,
    /// The variable that gets a secret.
    pub env: Option<String>,
    pub readonly: bool,
    pub required: bool,
    pub max_bytes: Option<u64>,
    pub mode: Option<u32>,
    pub owner: (u32, u32),
}

impl MountOptions {
    /// Parses `KEY=VALUE,…`. Without variables, this finds every mistake.
    pub(super) fn parse(text: &str, escape: char) -> Result<Self, String> {
        let unquoted = text.replace(['"', '\''], "");
        let pairs = unquoted.split(',').map(|field| {
            let (key, value) = field.split_once('=').unwrap_or((field, "true"));
            (key.to_ascii_lowercase(), value.to_owned())
        });
        let options = Self(pairs.collect());
        let mut expander = Expander::new(escape);
        if text.contains('$') {
            for (_, value) in &options.0 {
                expander.check(value)?;
            }
        } else {
            options.resolve(|value| expander.expand(value, &|_| None))?;
        }
        Ok(options)
    }

    /// Returns the stage or the image that `from` names.
    pub fn origin(&self) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(key, _)| key == "from")?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    /// Replaces the variables by calling `expand`, and checks the options.
    pub fn resolve(
        &self,
        mut expand: impl FnMut(&str) -> Result<String, String>,
    ) -> Result<Mount, String> {
        let mut mount = Mount::default();
        let mut readonly = None;
        for (key, value) in &self.0 {
            let value = expand(value)?;
            let text = value.to_ascii_lowercase();
            let invalid = |expected| format!("--mount: {key} must be {expected}");
            let boolean = || match text.as_str() {
                "true" | "t" | "1" => Ok(true),
                "false" | "f" | "0" => Ok(false),
                _ => Err(invalid("true or false")),
            };
            let number = || text.parse().map_err(|_| invalid("a number"));
            match key.as_str() {
                "type" => {
                    let kind = parse_kind(&text);
                    mount.kind =
                        kind.ok_or_else(|| invalid("bind, cache, secret, ssh or tmpfs"))?;
                }
                "source" | "src" => mount.source = value,
                "target" | "dst" | "destination" => mount.target = value,
                "id" => mount.id = value,
                "env" => mount.env = Some(value),
                "readonly" | "ro" => readonly = Some(boolean()?),
                "readwrite" | "rw" => readonly = Some(!boolean()?),
                "required" => mount.required = boolean()?,
                "uid" => mount.owner.0 = number()?,
                "gid" => mount.owner.1 = number()?,
                "mode" => {
                    let mode = u32::from_str_radix(&text, 8)
                        .ok()
                        .filter(|it| *it <= 0o7777);
                    mount.mode = Some(mode.ok_or_else(|| invalid("octal, such as 0400"))?);
                }
                "size" => {
                    let size = parse_size(&text).ok_or_else(|| invalid("a size, such as 64m"))?;
                    mount.max_bytes = Some(size);
                }
                // Each step works on a copy of a cache, which is safe under every kind of sharing.
                "sharing" if ["shared", "private", "locked"].contains(&text.as_str()) => {}
                "sharing" => return Err(invalid("shared, private or locked")),
                "from" => {}
                _ => return Err(format!("--mount has no option `{}`", abridged(key))),
            }
        }
        let is_writable = matches!(mount.kind, MountKind::Cache | MountKind::Tmpfs);
        mount.readonly = readonly.unwrap_or(!is_writable);
        match mount.kind {
            MountKind::Secret => mount.fill_in_secret()?,
            MountKind::Ssh if mount.required => {
                return Err("a build has no SSH agent. Use HTTPS with a secret".into());
            }
            _ => {}
        }
        Ok(mount)
    }
}

impl Mount {
    /// Sets a secret's id from its target, or the reverse. One that is only a variable has no target.
    fn fill_in_secret(&mut self) -> Result<(), String> {
        let last_name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        if !self.source.is_empty() {
            self.id = std::mem::take(&mut self.source);
        }
        if self.id.is_empty() {
            self.id = last_name(&self.target);
        }
        if self.id.is_empty() {
            return Err("a secret mount needs an id or a target".into());
        }
        if self.target.is_empty() && self.env.is_none() {
            self.target = format!("/run/secrets/{}", last_name(&self.id));
        }
        Ok(())
    }
}

fn parse_kind(text: &str) -> Option<MountKind> {
    Some(match text {
        "bind" => MountKind::Bind,
        "cache" => MountKind::Cache,
        "tmpfs" => MountKind::Tmpfs,
        "secret" => MountKind::Secret,
        "ssh" => MountKind::Ssh,
        _ => return None,
    })
}

/// Parses a number of bytes, or a size with a binary unit.
fn parse_size(text: &str) -> Option<u64> {
    let with_unit = || Some(text.parse::<belljar_policy::Size>().ok()?.bytes());
    text.parse().ok().or_else(with_unit)
}
