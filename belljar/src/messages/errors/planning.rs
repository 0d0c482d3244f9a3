//! The next steps for the errors of policies, recipes and builds.

use belljar_sandbox::ErrorReport;

use super::did_you_mean;

/// Returns advice on what to do about the error, or `None` if this file has none for its code, or
/// the advice needs a detail that the report lacks.
pub(super) fn next_step(report: &ErrorReport) -> Option<String> {
    let detail = |name| report.details.get(name);
    let name = detail("sandbox").unwrap_or("NAME");
    let step = match report.code.as_str() {
        // Policies and recipes.
        "forbidden_by_system_policy" => match detail("forbidden").and_then(flag_for) {
            Some(flag) => format!("Leave out {flag}, or ask this host's administrator"),
            None => "Ask this host's administrator".into(),
        },
        "share_has_credentials" => format!(
            "Share only what is needed, and pass a key with --secret. To share it anyway: --unmask '{}'",
            detail("name")?
        ),
        "signing_unavailable" => {
            "Make `git commit -S` work on the host, or leave out --sign-commits and sign_commits"
                .into()
        }
        "project_file_links_out" => {
            "To see why: belljar policy show --policy FILE, in another directory".into()
        }
        "preset_exists" => format!(
            "Add to it with --preset {}, or replace it with --force",
            detail("preset")?
        ),
        "recipe_not_found" => match did_you_mean(report) {
            Some(question) => question,
            None => format!(
                "Choose one of {}, or put a command after `--`",
                detail("known")?
            ),
        },

        // Tools.
        "command_not_found" => super::super::tools::for_command(detail("command")?)?,
        "tool_not_found" => match did_you_mean(report) {
            Some(question) => question,
            None => format!(
                "Choose one of {}, or describe it in ~/.config/belljar/tools/NAME.toml",
                detail("known")?
            ),
        },
        "tool_unavailable" => match detail("available") {
            Some(_) => format!(
                "Install it on the host, or choose another with --tool {}@VERSION",
                detail("tool")?
            ),
            None => "Install it on the host, or choose an image that has it with --image".into(),
        },

        // Builds.
        "build_step_failed" => format!("To see what it connected to: belljar audit {name}"),
        "layer_too_large" => "Remove that, or pass a larger --disk".into(),
        "build_stage_not_found" => match detail("known") {
            Some(known) => format!("The stages are {known}"),
            None => "Name one with FROM IMAGE AS NAME".into(),
        },
        "build_registry_denied" => "To fetch the image all the same: belljar image pull".into(),
        "dockerfile_names_image_path" => {
            "Give it a name with: belljar image import PATH --tag NAME".into()
        }
        "devcontainer_ambiguous" => "Choose one with --devcontainer=PATH".into(),
        "devcontainer_needs_trust" => format!(
            "To allow it: belljar trust --devcontainer={}",
            detail("path")?
        ),
        "devcontainer_file_hidden" => "To see the rule: belljar policy check PATH".into(),
        "build_download_failed" => format!("To allow it: --allow {}", detail("rule")?),
        "build_secret_missing" => {
            format!("Give it with --build-secret id={},src=FILE", detail("id")?)
        }
        "build_secret_in_layer" => {
            "Remove that in the same RUN. If the value belongs in the image, use --build-arg".into()
        }
        _ => return None,
    };
    Some(step)
}

/// Returns the flag that asks for something which the system policy can forbid.
fn flag_for(forbidden: &str) -> Option<&'static str> {
    match forbidden {
        "no-jail" => Some("--no-jail"),
        "volumes" => Some("-v"),
        "add-host" => Some("--add-host"),
        "host-ports" => Some("--host-port"),
        _ => None,
    }
}
