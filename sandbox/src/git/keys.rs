//! Decides what happens to each of the user's git settings on its way into the guest.
//!
//! Any tool can keep a password in git's configuration, so only the sections that are listed here
//! come in whole.

use belljar_share::GitSetting;
use belljar_supervisor::egress::SshHost;

use super::filters;
use crate::recipe::{Redactor, TextKind};

/// The sections that say how git behaves.
const SECTIONS: &str = "add advice alias am apply attr author blame branch checkout clean clone \
    color column commit commitgraph committer completion core diff fastimport feature fetch filter \
    format fsck gc gitflow gpg grep help i18n index init interactive lfs log lsrefs mailinfo mailmap \
    maintenance merge notes pack pager pretty protocol pull push rebase receive remote remotes \
    repack rerere revert safe sequence showbranch sparse splitindex stash status submodule tag \
    trailer transfer uploadpack url versionsort worktree";

/// The sections about the host's logins, network and logs. Of any other unlisted section, only
/// booleans come in.
const HOST_SECTIONS: &str = "credential hook http imap sendemail trace2";

/// The keys that say who the user is. A key's id looks like a token, but is public.
const IDENTITY: &str = "author.email author.name committer.email committer.name github.user \
    user.email user.name user.signingkey user.useconfigonly";

/// The keys that only make sense on the host. `*` stands for a subsection.
const HOST_KEYS: &str = "core.checkstat core.fsmonitor diff.guitool diff.tool gpg.*.program \
    gpg.program help.browser help.format init.templatedir lfs.*.args lfs.*.path \
    lfs.*.standalonetransferagent lfs.standalonetransferagent lfs.storage maintenance.repo \
    merge.*.name merge.*.recursive merge.guitool merge.tool push.gpgsign remote.*.proxy";

/// The keys that name a program, as does each one in `pager`. Git works without them.
const PROGRAM_KEYS: &str = "core.alternaterefscommand core.askpass core.editor core.gitproxy \
    core.pager core.sshcommand diff.*.command diff.*.textconv diff.external gc.recentobjectshook \
    interactive.difffilter merge.*.driver sequence.editor trailer.*.cmd trailer.*.command \
    uploadpack.packobjectshook";

/// The programs that every guest with git has.
const PORTABLE_PROGRAMS: &str = ": cat false git true";

/// The keys that name a file for git to read.
const FILE_KEYS: &str = "blame.ignorerevsfile commit.template core.attributesfile \
    core.excludesfile diff.orderfile fetch.*.skiplist format.signaturefile fsck.skiplist \
    gpg.*.allowedsignersfile gpg.*.revocationfile mailmap.file receive.*.skiplist";

/// The parts of a name that mark its value as a secret.
const SECRET_WORDS: [&str; 6] = ["apikey", "credential", "pass", "pwd", "secret", "token"];

/// What happens to a setting.
pub(super) enum Verdict {
    /// The guest gets this in its place.
    Keep(GitSetting),
    /// The value is the path of a file that the guest needs too.
    File,
    /// The value is a directory of programs, which only works if the guest has it.
    Directory,
    /// The setting is for the host only.
    Drop,
    /// The setting may hold a secret, which the user is told. The guest gets this in its place.
    Secret(Option<GitSetting>),
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// Returns what happens to `setting`, which is not an include. The guest can log in to `ssh_hosts`.
pub(super) fn judge(setting: &GitSetting, ssh_hosts: &[SshHost]) -> Verdict {
    let key = setting.pattern();
    if is_listed(IDENTITY, &key) && !setting.bytes().starts_with(b"-----BEGIN") {
        return Verdict::Keep(setting.clone());
    }
    let is_wanted = if is_listed(SECTIONS, &setting.section) {
        !is_listed(HOST_KEYS, &key)
    } else {
        setting.boolean().is_some()
            && !setting.section.is_empty()
            && !is_listed(HOST_SECTIONS, &setting.section)
    };
    let names_program = setting.section == "pager" || is_listed(PROGRAM_KEYS, &key);
    if !is_wanted || (names_program && !is_portable(setting)) {
        return Verdict::Drop;
    }

    let mut kept = setting.clone();
    match key.as_str() {
        key if is_listed(FILE_KEYS, key) => return Verdict::File,
        "core.hookspath" => return Verdict::Directory,
        // Git wants a key before it asks for a signature, but the host chooses its own.
        "gpg.*.defaultkeycommand" => return Verdict::Keep(setting.with_value("echo key::host")),
        "url.*.insteadof" | "url.*.pushinsteadof" => {
            let base = String::from_utf8_lossy(setting.subsection.as_deref().unwrap_or_default());
            kept.subsection = Some(reachable_url(&base, ssh_hosts).into());
        }
        _ => {}
    }
    if may_hold_secret(&kept) {
        // Without its command, a filter would be skipped silently.
        return Verdict::Secret(filters::is_command(setting).then(|| setting.with_value("false")));
    }
    Verdict::Keep(kept)
}

/// Returns whether the command in `setting` works in any guest.
fn is_portable(setting: &GitSetting) -> bool {
    let command = String::from_utf8_lossy(setting.bytes());
    let program = command.split(' ').next().unwrap_or_default();
    setting.boolean().is_some()
        || (is_listed(PORTABLE_PROGRAMS, program) && !command.contains(['|', ';', '&', '$', '`']))
}

/// Returns the start of a URL without its login. An SSH address becomes an HTTPS one, unless the
/// guest can log in there: the user's rule would otherwise break every HTTPS remote of that host.
fn reachable_url(base: &str, ssh_hosts: &[SshHost]) -> String {
    let without_login = |authority: &str| -> String {
        let host = authority.rsplit('@').next().unwrap_or_default();
        host.into()
    };
    let (host, path) = match base.split_once("://") {
        Some((scheme, rest)) => {
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            match scheme {
                "http" | "https" => {
                    return format!("{scheme}://{}{path}", without_login(authority));
                }
                "ssh" => (without_login(authority), path.to_owned()),
                _ => return base.into(),
            }
        }
        None => match base.split_once(':') {
            Some((login, path)) if login.contains('@') && !login.contains('/') => {
                (without_login(login), format!("/{path}"))
            }
            _ => return base.into(),
        },
    };
    let host = host.trim_end_matches(":22");
    let can_log_in = |it: &SshHost| it.name.to_string().eq_ignore_ascii_case(host);
    if host.contains(':') || ssh_hosts.iter().any(can_log_in) {
        return base.into();
    }
    format!("https://{host}{path}")
}

/// Returns whether the name, the subsection or the value of `setting` suggests a secret.
pub(super) fn may_hold_secret(setting: &GitSetting) -> bool {
    let has_free_name = is_listed("alias pager pretty", &setting.section);
    let is_secret_name = SECRET_WORDS.iter().any(|it| setting.name.contains(it));
    if is_secret_name && !has_free_name && setting.boolean().is_none() {
        return true;
    }
    let texts = setting.subsection.iter().chain(&setting.value);
    // Most values are short words, for which no pattern needs to be compiled.
    let mut texts = texts.filter(|it| it.len() >= 16 || it.contains(&b':') || it.contains(&b'='));
    texts.any(|text| {
        let mut text = String::from_utf8_lossy(text).into_owned();
        Redactor::default().scrub(&mut text, TextKind::Setting)
    })
}

/// Returns whether `setting` names the program that signs.
pub(super) fn is_signing_program(setting: &GitSetting) -> bool {
    setting.section == "gpg" && setting.name == "program"
}

/// Returns whether `setting` shows that the user signs commits or tags.
pub(super) fn is_about_signing(setting: &GitSetting) -> bool {
    match setting.pattern().as_str() {
        "commit.gpgsign" | "tag.gpgsign" | "tag.forcesignannotated" => {
            setting.boolean() != Some(false)
        }
        key => key == "user.signingkey" || setting.section == "gpg",
    }
}
