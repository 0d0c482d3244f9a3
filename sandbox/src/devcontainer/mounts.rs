//! Parses mounts and ports, as Docker's flags spell them.

use std::path::PathBuf;

use belljar_supervisor::spec::Publish;

/// The fields of a `--mount` that matter here.
#[derive(Debug, Default)]
pub(super) struct Mount {
    pub is_bind: bool,
    pub source: PathBuf,
    pub target: PathBuf,
    pub readonly: bool,
}

impl Mount {
    /// Parses `type=bind,source=…,target=…`.
    pub fn parse(text: &str) -> Self {
        let mut mount = Self::default();
        for field in text.split(',') {
            let (key, value) = field.split_once('=').unwrap_or((field, "true"));
            mount.set(key, value);
        }
        mount
    }

    /// Parses `SOURCE:TARGET[:OPTIONS]`. A source that is not a path names a volume of Docker's.
    pub fn parse_short(text: &str) -> Self {
        let mut parts = text.splitn(3, ':');
        let source = parts.next().unwrap_or_default();
        let target = parts.next();
        let options = parts.next().unwrap_or_default();
        Self {
            is_bind: target.is_some() && source.starts_with(['/', '.', '~']),
            source: source.into(),
            target: target.unwrap_or(source).into(),
            readonly: options.split(',').any(|option| option == "ro"),
        }
    }

    /// Sets one field. Others, such as `consistency`, have no effect on Linux.
    pub fn set(&mut self, key: &str, value: &str) {
        match key.trim().to_ascii_lowercase().as_str() {
            "type" => self.is_bind = value == "bind",
            "source" | "src" => self.source = value.into(),
            "target" | "dst" | "destination" => self.target = value.into(),
            "readonly" | "ro" | "read_only" => self.readonly = !matches!(value, "false" | "0"),
            _ => {}
        }
    }
}

/// Parses `[[ADDRESS:]HOST_PORT:]PORT[/tcp]` or `localhost:PORT`. The address is dropped, because
/// ports are published on the loopback only.
pub(super) fn parse_port(text: &str) -> Option<Publish> {
    let mut parts = text.trim().trim_end_matches("/tcp").rsplit(':');
    let guest = parts.next()?.parse().ok().filter(|port| *port != 0)?;
    let host = match parts.next() {
        None | Some("localhost" | "127.0.0.1") => guest,
        Some("") => 0,
        Some(host) => host.parse().ok()?,
    };
    Some(Publish { host, guest })
}
