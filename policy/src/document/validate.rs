//! Checks the rules that the types of a parsed policy file (a [`Document`]) cannot enforce.

use super::{Document, Secret};
use crate::names::{check_preset_name, is_variable_name};
use crate::{EnvValue, Error, Hosts, paths};

impl Document {
    /// Fails on the first invalid setting.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        for text in self.image.iter().chain(&self.setup) {
            if text.value.trim().is_empty() || text.value.contains('\0') {
                let message = "an image or a setup command cannot be empty or contain a NUL";
                return Err(self.invalid(text, message));
            }
        }
        for tool in &self.tools {
            let starts_with_name = tool.value.starts_with(|c: char| c.is_ascii_alphanumeric());
            if !starts_with_name || tool.value.contains(char::is_control) {
                let message =
                    "a tool is a name with an optional version, such as node or python@3.12";
                return Err(self.invalid(tool, message));
            }
        }
        for (name, value) in &self.env {
            validate_variable(name, &value.value)
                .map_err(|reason| self.invalid(value, format!("variable `{name}`: {reason}")))?;
        }
        if let Some(cpus) = &self.resources.cpus
            && cpus.value == 0
        {
            return Err(self.invalid(cpus, "`cpus` must be 1 or more"));
        }

        for (_, patterns) in self.files.lists() {
            for pattern in patterns {
                paths::check_pattern(&pattern.value)
                    .map_err(|error| self.invalid(pattern, error.to_string()))?;
            }
        }

        for name in &self.network.presets {
            check_preset_name(&name.value)
                .map_err(|error| self.invalid(name, error.to_string()))?;
        }
        for rule in &self.network.deny {
            if rule.value.repos.is_some()
                || rule.value.push.is_some()
                || !rule.value.private
                || rule.value.index.is_some()
            {
                let message = "a deny rule takes only `host`, `methods` and `paths`: put other limits on the allow rule";
                return Err(self.invalid(rule, message));
            }
        }

        for (name, secret) in &self.secrets {
            validate_secret(name, &secret.value)
                .map_err(|reason| self.invalid(secret, format!("secret `{name}`: {reason}")))?;
        }
        Ok(())
    }
}

/// Fails with the reason if an entry of `[env]` is invalid.
fn validate_variable(name: &str, value: &EnvValue) -> Result<(), &'static str> {
    let is_name = |name: &str| !name.is_empty() && !name.contains(['=', '\0']);
    match value {
        _ if !is_name(name) => Err("a name cannot be empty, or contain `=` or a NUL"),
        EnvValue::Host { variable } if !is_variable_name(variable) => {
            Err("write the name of the host's variable alone, without `$`")
        }
        EnvValue::Text(text) if text.contains('\0') => Err("a value cannot contain a NUL"),
        _ => Ok(()),
    }
}

/// Fails with the reason if the `[secrets.NAME]` table is invalid.
fn validate_secret(name: &str, secret: &Secret) -> Result<(), &'static str> {
    if !is_variable_name(name) || !secret.variable.as_deref().is_none_or(is_variable_name) {
        return Err(
            "a variable's name contains only letters, digits and `_`, and does not start with a digit",
        );
    }

    let sources = [
        secret.variable.is_some(),
        secret.file.is_some(),
        secret.command.is_some(),
    ];
    if sources.into_iter().filter(|&is_set| is_set).count() > 1 {
        return Err("give only one of `variable`, `file` and `command`");
    }
    if let Some(file) = &secret.file
        && file.as_os_str().is_empty()
    {
        return Err("`file` is empty");
    }
    if let Some(command) = &secret.command
        && command.first().is_none_or(String::is_empty)
    {
        return Err("`command` names no program");
    }
    if let Some(field) = &secret.field
        && !field.starts_with('/')
    {
        return Err("`field` must be a JSON pointer, such as /tokens/access");
    }

    if secret.hosts.is_empty() {
        return Err("list the `hosts` that may receive it");
    }
    for pattern in &secret.hosts {
        if matches!(pattern.hosts, Hosts::Any | Hosts::Range(_)) {
            return Err(
                "with `*` or a range in `hosts`, it could be sent to anyone: name its hosts",
            );
        }
    }
    if let Some(file) = &secret.guest_file
        && !file.template.contains("{}")
    {
        return Err("the `template` of its `guest_file` needs `{}` where the placeholder goes");
    }
    Ok(())
}
