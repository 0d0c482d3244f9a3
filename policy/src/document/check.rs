//! The mistakes in a document that its types cannot rule out.

use super::{Document, Secret};
use crate::names::{check_preset_name, is_variable_name};
use crate::{Error, Hosts, paths};

impl Document {
    pub(crate) fn check(&self) -> Result<(), Error> {
        for text in self.image.iter().chain(&self.setup) {
            if text.value.trim().is_empty() || text.value.contains('\0') {
                return Err(self.invalid(
                    text,
                    "an image or a setup command cannot be empty or hold a NUL",
                ));
            }
        }
        if let Some(cpus) = self.resources.cpus.as_ref().filter(|cpus| cpus.value == 0) {
            return Err(self.invalid(cpus, "`cpus` must be 1 or more"));
        }
        for pattern in self
            .files
            .lists()
            .into_iter()
            .flat_map(|(_, patterns)| patterns)
        {
            paths::check_pattern(&pattern.value)
                .map_err(|error| self.invalid(pattern, error.to_string()))?;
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
            check_secret(name, &secret.value)
                .map_err(|reason| self.invalid(secret, format!("secret `{name}`: {reason}")))?;
        }
        Ok(())
    }
}

fn check_secret(name: &str, secret: &Secret) -> Result<(), &'static str> {
    let sources = [
        secret.variable.is_some(),
        secret.file.is_some(),
        secret.command.is_some(),
    ];
    if !is_variable_name(name) || !secret.variable.as_deref().is_none_or(is_variable_name) {
        Err("a variable's name holds letters, digits and `_`, and does not start with a digit")
    } else if sources.into_iter().filter(|&given| given).count() > 1 {
        Err("give only one of `variable`, `file` and `command`")
    } else if secret
        .file
        .as_ref()
        .is_some_and(|file| file.as_os_str().is_empty())
    {
        Err("`file` is empty")
    } else if secret
        .command
        .as_ref()
        .is_some_and(|words| words.first().is_none_or(String::is_empty))
    {
        Err("`command` names no program")
    } else if secret
        .field
        .as_ref()
        .is_some_and(|field| !field.starts_with('/'))
    {
        Err("`field` is a JSON pointer, such as /tokens/access")
    } else if secret.hosts.is_empty() {
        Err("list the `hosts` that may get it")
    } else if secret
        .hosts
        .iter()
        .any(|pattern| matches!(pattern.hosts, Hosts::Any | Hosts::Range(_)))
    {
        Err("bound to `*` or a range, it could be sent to anyone: name its hosts")
    } else if secret
        .guest_file
        .as_ref()
        .is_some_and(|file| !file.template.contains("{}"))
    {
        Err("the `template` of its `guest_file` needs `{}` where the placeholder goes")
    } else {
        Ok(())
    }
}
