//! Makes a filter that cannot run in the guest an error.
//!
//! By default git ignores a failed filter, and stores the file as it is. That would commit a large
//! file in place of its pointer, or the plain text of an encrypted one.

use std::collections::BTreeSet;

use belljar_share::GitSetting;

/// Returns whether `setting` gives a filter's command.
pub(super) fn is_command(setting: &GitSetting) -> bool {
    setting.section == "filter"
        && setting.subsection.is_some()
        && matches!(&*setting.name, "clean" | "smudge" | "process")
}

/// Returns the settings to put after `file`, so that each filter which it defines is required. `all`
/// are the settings of every file.
pub(super) fn requirements(file: &[GitSetting], all: &[GitSetting]) -> Vec<GitSetting> {
    let commands = file.iter().filter(|it| is_command(it));
    let filters: BTreeSet<_> = commands.map(|it| &it.subsection).collect();
    let mut added = Vec::new();
    for filter in filters {
        let is_key = |it: &GitSetting, name: &str| {
            it.section == "filter" && it.subsection == *filter && it.name == name
        };
        let required = file.iter().rfind(|it| is_key(it, "required"));
        if required.is_some_and(|it| it.boolean() == Some(true)) {
            continue;
        }
        let mut add = |name: &str, value: &str| {
            added.push(GitSetting {
                section: "filter".into(),
                subsection: filter.clone(),
                name: name.into(),
                value: Some(value.into()),
            });
        };
        let has_command = |name: &str| {
            let last = all.iter().rfind(|it| is_key(it, name));
            last.is_some_and(|it| !it.bytes().is_empty())
        };
        // A required filter needs a command for both directions.
        for direction in ["clean", "smudge"] {
            if !has_command(direction) && !has_command("process") {
                add(direction, "cat");
            }
        }
        add("required", "true");
    }
    added
}
