//! The shell scripts that install a tool in a build step, and the reports that they leave.
//!
//! A report comes from a guest. Only package names and the digits of versions are taken from it.

use super::catalog::Tool;
use super::definition::Install;
use super::used::Source;
use super::version::find_version;

/// The guest's directory for the reports, and for the links to the tools' commands.
pub(crate) const TOOLS_DIR: &str = "/opt/belljar/tools";

/// A version that an image has, or that its distribution offers.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The package to install, or `None` if the image has this version already.
    pub package: Option<String>,
    pub version: String,
}

/// Writes the scripts for one tool.
pub(crate) struct Installer<'a> {
    pub tool: &'a Tool,
    pub install: &'a Install,
}

impl Installer<'_> {
    /// Returns the path at which each script leaves its report.
    pub fn report_path(&self) -> String {
        format!("{TOOLS_DIR}/{}.txt", self.tool.name)
    }

    /// Returns the script that lists the [`Offer`]s, and installs nothing.
    pub fn probe(&self) -> String {
        let first = self.install.apt.first();
        let pattern = self
            .install
            .apt_versions
            .as_ref()
            .map(|it| format!("^{it}$"));
        let packages = pattern.as_ref().or(first).map_or("", String::as_str);
        self.script(&[("packages", packages)], include_str!("probe.sh"))
    }

    /// Returns the script that installs the tool, unless the image has it. With a `package` in
    /// place of the first, or a `version` for the tool's own script, it installs in any case.
    pub fn installation(&self, package: Option<&str>, version: Option<&str>) -> String {
        let install = self.install;
        let mut apt = install.apt.clone();
        if let (Some(package), Some(first)) = (package, apt.first_mut()) {
            *first = package.into();
        }
        let provides = match &install.provides[..] {
            [] => self.tool.main_command().to_owned(),
            commands => commands.join(" "),
        };
        let is_forced = package.is_some() || version.is_some();
        let variables = [
            ("provides", if is_forced { "" } else { provides.as_str() }),
            ("apt", &apt.join(" ")),
            ("apk", &install.apk.join(" ")),
            ("dnf", &install.dnf.join(" ")),
            ("run", install.run.as_deref().unwrap_or_default()),
            ("VERSION", version.unwrap_or_default()),
        ];
        self.script(&variables, include_str!("install.sh"))
    }

    /// Returns `body` after the assignments of `variables` and of those that both scripts use.
    fn script(&self, variables: &[(&str, &str)], body: &str) -> String {
        let report = self.report_path();
        let common = [
            ("tool", self.tool.name.as_str()),
            ("command", self.tool.main_command()),
            ("version", self.install.version.as_deref().unwrap_or(":")),
            ("report", &report),
        ];
        let mut script = String::new();
        for (name, value) in common.iter().chain(variables) {
            // Only a NUL cannot be quoted.
            let value = shlex::try_quote(value).unwrap_or_default();
            script += &format!("{name}={value}\n");
        }
        script + body
    }
}

/// Parses the report of [`Installer::probe`].
pub(crate) fn parse_offers(report: &str) -> Vec<Offer> {
    let offers = report.lines().filter_map(|line| {
        let (package, version) = line.split_once(' ')?;
        let is_name = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        if package == "-" {
            return Some((None, find_version(version)?));
        }
        if !package.starts_with(char::is_alphanumeric) || !package.chars().all(is_name) {
            return None;
        }
        // A Debian version may start with an epoch, as in `2:1.19~1`.
        let version = version.split_once(':').map_or(version, |(_, rest)| rest);
        let version = version.split(['-', '+', '~', 'u']).next()?;
        Some((Some(package.to_owned()), find_version(version)?))
    });
    offers
        .map(|(package, version)| Offer { package, version })
        .collect()
}

/// Parses the report of [`Installer::installation`], which has the source and the version.
pub(crate) fn parse_result(report: &str) -> (Source, Option<String>) {
    let (source, output) = report.split_once('\n').unwrap_or_default();
    let source = match source {
        "packages" => Source::Distribution,
        "script" => Source::Script,
        _ => Source::Image,
    };
    (source, find_version(output))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_parsed() {
        let report = "- go version go1.18.2 linux\ngolang-go 2:1.19~1\nopenjdk-8-jdk 8u392-ga-1.2\n\
                      gone (none)\n--evil 1.0\n$(id) 1.0\n";
        let offers = parse_offers(report);
        let offers = Vec::from_iter(
            offers
                .iter()
                .map(|it| (it.package.as_deref(), &*it.version)),
        );
        assert_eq!(
            offers,
            [
                (None, "1.18.2"),
                (Some("golang-go"), "1.19"),
                (Some("openjdk-8-jdk"), "8")
            ]
        );
        assert_eq!(
            parse_result("packages\n\x1b[1mApache Maven 3.8.7\x1b[m"),
            (Source::Distribution, Some("3.8.7".into()))
        );
    }
}
