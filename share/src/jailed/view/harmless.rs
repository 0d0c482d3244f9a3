//! The git config keys that the guest may change on the host without the user's review. They name
//! no program and no file, and they cannot redirect the user's pushes.

use crate::common::git::{Config, Edit, Key};

/// Keys that are harmless with any value. `*` stands for a subsection.
const ANY_VALUE: &[&str] = &[
    "branch.*.description",
    "branch.*.merge",
    "branch.*.rebase",
    "branch.*.vscode-merge-base",
    "branch.autosetupmerge",
    "branch.autosetuprebase",
    "color.ui",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.logallrefupdates",
    "core.precomposeunicode",
    "core.quotepath",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.objectformat",
    "extensions.refstorage",
    "extensions.relativeworktrees",
    "extensions.worktreeconfig",
    "fetch.prune",
    "gc.auto",
    "index.sparse",
    "init.defaultbranch",
    "lfs.*.locksverify",
    "lfs.repositoryformatversion",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "rebase.autosquash",
    "rebase.autostash",
    "remote.*.gh-resolved",
    "remote.*.prune",
    "remote.*.tagopt",
    "rerere.enabled",
    "submodule.*.active",
    "submodule.active",
    "user.email",
    "user.name",
];

/// Returns whether `edit` may be applied to the host's config without review.
pub(crate) fn is_harmless(edit: &Edit, host: &Config) -> bool {
    let Key { section, name } = &edit.key;
    let sub = if section.sub.is_some() { ".*" } else { "" };
    let pattern = format!("{}{sub}.{name}", section.name);
    let all = |check: &dyn Fn(&[u8]) -> bool| {
        let mut values = edit.values.iter();
        values.all(|value| value.as_deref().is_some_and(check))
    };
    match pattern.as_str() {
        "core.bare" => all(&|value| value == b"false"),
        // Git LFS records that a server wants a login.
        "lfs.*.access" => all(&|value| value == b"basic" || value == b"none"),
        // Git also accepts a URL or a path here, so require the name of an existing remote.
        "branch.*.remote" | "branch.*.pushremote" => {
            all(&|name| name == b"." || host.has_remote(name))
        }
        // Without a URL, git would fetch missing objects from the remote's name.
        "remote.*.promisor" | "remote.*.partialclonefilter" => {
            let name = section.sub.as_deref().unwrap_or_default();
            edit.values.is_empty() || host.has_remote(name)
        }
        "remote.*.fetch" => all(&writes_only_tracking_refs),
        // `.gitmodules` is shared, so the guest can already set the same URL there.
        "submodule.*.url" => all(&is_plain_url),
        // A new clone may set its first remote. A later remote could replace the user's own.
        "remote.*.url" => {
            let has_remote = host.keys_in("remote").any(|key| key.name == "url");
            !has_remote && all(&is_plain_url)
        }
        pattern => ANY_VALUE.contains(&pattern),
    }
}

/// Returns whether a fetch with this refspec writes only under `refs/remotes/`.
fn writes_only_tracking_refs(refspec: &[u8]) -> bool {
    let mut sides = refspec.split(|&byte| byte == b':').skip(1);
    !refspec.starts_with(b"-") && sides.all(|to| to.starts_with(b"refs/remotes/"))
}

/// Returns whether `url` is a path or a URL that git handles itself, with no unusual characters and
/// no part that could be read as an option. An unknown scheme, and the form `name::address`, make
/// git run a helper program of that name.
fn is_plain_url(url: &[u8]) -> bool {
    let schemes: [&[u8]; 5] = [b"https://", b"http://", b"ssh://", b"git://", b"file://"];
    let rest = schemes.iter().find_map(|s| url.strip_prefix(*s));
    let rest = rest.unwrap_or(url);
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.~/:@+ ".contains(byte);
    let has = |part: &[u8]| rest.windows(part.len()).any(|window| window == part);
    rest.iter().all(is_plain)
        && !rest.starts_with(b"-")
        && !has(b"::")
        && !has(b"://")
        && !has(b"@-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Config {
        Config::parse(text.as_bytes()).unwrap()
    }

    /// A key is harmless only if it runs nothing and redirects nothing.
    #[test]
    fn harmless_and_harmful_keys() {
        let harmless = |host: &str, added: &str| {
            let both = parse(&format!("{host}\n{added}"));
            let host = parse(host);
            both.edits_since(&host)
                .iter()
                .all(|edit| is_harmless(edit, &host))
        };
        for text in [
            "[User]\nName = A",
            "[branch \"a.b\"]\nremote = .\nmerge = refs/heads/a",
            "[remote \"o\"]\nurl = git@example.com:a/b.git\nfetch = +refs/heads/*:refs/remotes/o/*",
        ] {
            assert!(harmless("", text), "{text}");
        }
        for text in [
            "[core]\nfsmonitor = x",
            "[core]\nhooksPath = x",
            "[core]\nbare = true",
            "[branch \"a\"]\npushRemote = unknown",
            "[diff]\nexternal = x",
            "[filter \"a\"]\nclean = x",
            "[include]\npath = x",
            "[alias]\nst = !x",
            "[user \"x\"]\nname = x",
            "[remote \"o\"]\nurl = ext::sh -c x",
            "[remote \"o\"]\nurl = evil://x",
            "[remote \"o\"]\nurl = ssh://-oProxyCommand/x",
            "[remote \"o\"]\nfetch = +refs/heads/*:refs/heads/*",
            "[branch \"a\"]\nremote = https://example.com/x",
            "[remote \"evil::x\"]\npromisor = true",
        ] {
            assert!(!harmless("", text), "{text}");
        }
        assert!(!harmless(
            "[remote \"o\"]\nurl = /a",
            "[remote \"p\"]\nurl = /b"
        ));
    }
}
