//! Collects the package managers' indexes, and the guest's configuration for them.

use belljar_policy::packages::{IndexKind, Mirrors};
use belljar_policy::{Layer, Notice, NoticeKind, Origin};
use tracing::warn;
use url::Url;

use crate::host_tools::ToolResult;

/// The indexes so far, and the warnings about them.
#[derive(Default)]
pub(super) struct MirrorCollector {
    pub mirrors: Mirrors,
    warnings: Vec<String>,
    /// Whether the guest's apt gets the host's sources in place of the image's.
    pub replaces_apt_sources: bool,
}

impl MirrorCollector {
    /// Allows the index at `url`, and returns its URL for the guest. Returns `None` if `url` cannot
    /// be an index. A login in `url` is not passed on, and causes a warning.
    pub fn add(&mut self, kind: IndexKind, url: &str) -> Option<Url> {
        let url = Url::parse(url.trim()).ok()?;
        let for_guest = self.mirrors.add(kind, &url)?;
        if !url.username().is_empty() || url.password().is_some() {
            self.warn(format!(
                "the login for {for_guest} stays on the host. To use it, bind it as a secret"
            ));
        }
        Some(for_guest)
    }

    /// Adds a warning, unless it has been given.
    pub fn warn(&mut self, text: String) {
        if !self.warnings.contains(&text) {
            self.warnings.push(text);
        }
    }

    /// Sets a variable in the guest.
    pub fn set_variable(&mut self, name: &str, value: impl Into<String>) {
        self.mirrors.env.insert(name.into(), value.into());
    }

    /// Writes a file in the guest. One under `~/` is written only if the guest has none.
    pub fn write(&mut self, path: &str, text: String) {
        let files = if path.starts_with("~/") {
            &mut self.mirrors.default_files
        } else {
            &mut self.mirrors.files
        };
        files.insert(path.into(), text);
    }

    /// Applies the result of one tool's query, or adds a warning if the query failed.
    pub fn apply<T, R>(
        &mut self,
        tool: &str,
        result: ToolResult<T>,
        apply: impl FnOnce(T, &mut Self) -> R,
    ) -> Option<R> {
        match result {
            Ok(result) => Some(apply(result, self)),
            Err(reason) => {
                // The user gets the reason as a notice. It can quote the tool's configuration.
                warn!(tool, "cannot read the package manager's settings");
                self.warn(format!("nothing is allowed for {tool}: {reason}"));
                None
            }
        }
    }

    /// Returns the indexes, and adds the warnings to `notices`.
    pub fn finish(self, notices: &mut Vec<Notice>) -> Mirrors {
        for text in self.warnings {
            notices.push(Notice::new(NoticeKind::Warning, &preset_origin(), text));
        }
        self.mirrors
    }
}

/// Returns the origin of the preset's notices.
pub(super) fn preset_origin() -> Origin {
    Origin {
        file: Some("preset packages".into()),
        ..Layer::User.into()
    }
}
