//! Turns the keys of a `devcontainer.json` into a [`DevContainer`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use belljar_policy::{Layer, Notice, NoticeKind, Origin};
use belljar_supervisor::real_path;
use belljar_supervisor::spec::Volume;
use sha2::{Digest, Sha256};

use super::compose::Service;
use super::json::{JsonFile, Node};
use super::mounts::{Mount, parse_port};
use super::variables::{self, HostVariables};
use super::{Build, DevContainer, Error, LifecycleCommand};
use crate::Result;
use crate::text_file::read_text;

/// The commands that run in the guest, in order.
const COMMANDS: [&str; 4] = [
    "onCreateCommand",
    "updateContentCommand",
    "postCreateCommand",
    "postStartCommand",
];
/// The keys that are read by name, because their order in the file must not matter.
const ORDERED_KEYS: [&str; 8] = [
    "build",
    "context",
    "dockerComposeFile",
    "dockerFile",
    "image",
    "service",
    "workspaceFolder",
    "workspaceMount",
];
/// The keys that are for an editor, or ask for something that every guest has.
const KEYS_WITHOUT_EFFECT: [&str; 16] = [
    "$schema",
    "capAdd",
    "customizations",
    "extensions",
    "init",
    "name",
    "otherPortsAttributes",
    "overrideFeatureInstallOrder",
    "portsAttributes",
    "privileged",
    "runServices",
    "securityOpt",
    "settings",
    "shutdownAction",
    "updateRemoteUserUID",
    "waitFor",
];
/// The flags of `docker run` of which the same is true.
const FLAGS_WITHOUT_EFFECT: [&str; 6] = [
    "--cap-add",
    "--init",
    "--name",
    "--privileged",
    "--rm",
    "--security-opt",
];
const MAX_COMPOSE_FILES: usize = 16;
/// The limit on all values together, after their variables are replaced.
const MAX_TOTAL_BYTES: usize = 16 << 20;

/// Reads the file at `path`. Both paths are absolute, and `workspace` has no symlink in it.
pub(super) fn read(workspace: &Path, path: &Path, host: HostVariables) -> Result<DevContainer> {
    if path.starts_with(workspace) && !real_path(path).starts_with(workspace) {
        let is_named_by_user = path.components().any(|part| part == Component::ParentDir);
        if !is_named_by_user {
            return Err(Error::LeadsOut(path.into()).into());
        }
    }
    let text = read_text(path, &[workspace.into()])?;
    let file = JsonFile::parse(path, &text)?;
    let root = file.root();
    let mut reader = Reader {
        container: DevContainer {
            path: path.into(),
            workspace: workspace.into(),
            project_folder: Path::new("/workspaces")
                .join(workspace.file_name().unwrap_or_default()),
            ..DevContainer::default()
        },
        directory: path.parent().unwrap_or(path).into(),
        host,
        host_variables: BTreeSet::new(),
        has_host_values: false,
        total_bytes: 0,
        digest: Sha256::new_with_prefix(format!("{path:?} {text:?}")),
    };
    reader.read_folders(root)?;
    reader.read_image(root)?;
    for node in root.properties()? {
        reader.read_key(node)?;
    }
    for name in COMMANDS {
        if let Some(node) = root.get(name)? {
            reader.read_command(name, node)?;
        }
    }

    let mut container = reader.container;
    // The same text can name other paths and ports when the host's variables change.
    let outside = container.build.iter().filter(|build| build.leaves_project);
    let outside =
        Vec::from_iter(outside.map(|it| [&it.dockerfile, &it.context].map(|it| real_path(it))));
    let granted = format!("{:?} {:?} {outside:?}", container.mounts, container.ports);
    reader.digest.update(granted);
    container.digest = format!("{:x}", reader.digest.finalize());
    container.unsupported.sort_by_key(|it| it.origin.line);
    container.widenings.sort_by_key(|it| it.origin.line);
    Ok(container)
}

struct Reader<'a> {
    container: DevContainer,
    /// The directory of the file, from which its paths start.
    directory: PathBuf,
    host: HostVariables<'a>,
    /// The host's variables that are listed among the widenings.
    host_variables: BTreeSet<String>,
    /// Whether any of those is set.
    has_host_values: bool,
    total_bytes: usize,
    digest: Sha256,
}

impl Reader<'_> {
    /// Reads where the project is in the container, and where commands start.
    fn read_folders(&mut self, root: Node) -> Result<()> {
        if let Some(node) = root.get("workspaceMount")? {
            let mount = Mount::parse(&self.text(node)?);
            let inside = self
                .container
                .workspace
                .strip_prefix(lexical(&mount.source));
            match inside {
                Ok(inside) if mount.is_bind && mount.target.is_absolute() => {
                    self.container.project_folder = lexical(&mount.target.join(inside));
                }
                _ => self.ignore(node, "workspaceMount", "the whole project is shared"),
            }
        }
        if let Some(node) = root.get("workspaceFolder")? {
            let folder = lexical(&Path::new("/").join(self.text(node)?));
            match folder.strip_prefix(&self.container.project_folder) {
                Ok(inside) => self.container.workdir = inside.into(),
                Err(_) => self.container.project_folder = folder,
            }
        }
        Ok(())
    }

    /// Reads the Compose service, or else the Dockerfile, or else the image.
    fn read_image(&mut self, root: Node) -> Result<()> {
        if let Some(files) = root.get("dockerComposeFile")? {
            return self.read_compose(files, root.get("service")?);
        }
        let build = root.get("build")?;
        let in_build = |key| build.map_or(Ok(None), |build| build.get(key));
        let dockerfile = in_build("dockerfile")?.or(in_build("dockerFile")?);
        let Some(dockerfile) = dockerfile.or(root.get("dockerFile")?) else {
            return match (root.get("image")?, build) {
                (Some(node), _) => {
                    let image = self.text(node)?;
                    self.set_image(node, image)
                }
                (None, Some(build)) => Err(build.invalid("build needs a dockerfile").into()),
                (None, None) => Ok(()),
            };
        };

        let context = match in_build("context")?.or(root.get("context")?) {
            Some(node) => self.text(node)?,
            // The reference implementation uses the Dockerfile's directory.
            None => format!("{}/..", self.text(dockerfile)?),
        };
        if let Some(node) = in_build("options")? {
            self.ignore(node, "build.options", "Docker does not do the build");
        }
        let dockerfile_path = self.text(dockerfile)?;
        let build = Build {
            dockerfile: self.directory.join(dockerfile_path),
            context: self.directory.join(context),
            target: in_build("target")?.map(|it| self.text(it)).transpose()?,
            arguments: match in_build("args")? {
                Some(node) => self.map(node)?,
                None => BTreeMap::new(),
            },
            leaves_project: false,
        };
        self.set_build(dockerfile, build);
        Ok(())
    }

    /// Reads the service `service` from the Compose files that `node` lists.
    fn read_compose(&mut self, node: Node, service: Option<Node>) -> Result<()> {
        let name_node = service.ok_or_else(|| node.invalid("dockerComposeFile needs a service"))?;
        let name = name_node.text()?;
        let mut service = Service::default();
        for file in node.elements() {
            if self.container.compose_files.len() == MAX_COMPOSE_FILES {
                let reason = format!("there are over {MAX_COMPOSE_FILES} Compose files");
                return Err(file.invalid(reason).into());
            }
            let path = lexical(&self.directory.join(file.text()?));
            if !self.is_in_project(&path) {
                return Err(file.invalid("the file is outside the project").into());
            }
            let text = read_text(&path, &[]).map_err(|error| file.invalid(error.with_causes()))?;
            self.digest.update(format!("{text:?}"));
            service.merge(name, &path, &text)?;
            self.container.compose_files.push(path);
        }
        if !service.is_defined {
            let reason = format!("the Compose files have no service {name}");
            return Err(name_node.invalid(reason).into());
        }
        self.add_service(node, service)
    }

    /// Adds the settings of a Compose service. `node` is the list of its files.
    fn add_service(&mut self, node: Node, service: Service) -> Result<()> {
        let first_file = self.container.compose_files.first();
        let directory = first_file.and_then(|it| it.parent()).map(Path::to_owned);
        let directory = directory.unwrap_or_default();
        let mut expand =
            |text: Option<String>| text.map(|text| self.interpolate(node, &text)).transpose();
        let image = expand(service.image)?;
        let context = directory.join(expand(service.context)?.unwrap_or_default());
        let dockerfile = expand(service.dockerfile)?.unwrap_or_else(|| "Dockerfile".into());
        let target = expand(service.target)?;
        self.container.container_user = expand(service.user)?;
        self.container.container_env = self.interpolate_map(node, service.environment)?;
        if service.has_build {
            let build = Build {
                dockerfile: context.join(dockerfile),
                context,
                target,
                arguments: self.interpolate_map(node, service.arguments)?,
                leaves_project: false,
            };
            self.set_build(node, build);
        } else {
            let image = image.ok_or_else(|| node.invalid("the service has no image or build"))?;
            self.set_image(node, image)?;
        }

        for written in &service.ports {
            let port = self.interpolate(node, written)?;
            self.add_port(node, written, &port);
        }
        for written in &service.volumes {
            let mut text = written.clone();
            if let Some(rest) = written.strip_prefix("~/") {
                text = format!("${{HOME:-/}}/{rest}");
            }
            let mut mount = Mount::parse_short(&self.interpolate(node, &text)?);
            mount.source = lexical(&directory.join(&mount.source));
            match self.container.workspace.strip_prefix(&mount.source) {
                // This is the project's own mount, which may take its parents with it.
                Ok(inside) if mount.is_bind && written.starts_with('.') => {
                    self.set_project_mount(&mount.target.join(inside));
                }
                _ => self.add_mount(node, written, mount),
            }
        }
        for key in service.unsupported_keys {
            self.ignore(node, &format!("the service's {key}"), "it is not supported");
        }
        if !service.other_services.is_empty() {
            let what = format!("starting {}", service.other_services.join(", "));
            self.ignore(node, &what, "only the dev container's own service runs");
        }
        Ok(())
    }

    /// Notes that the project is at `target`, if the folder in which commands start is inside that.
    fn set_project_mount(&mut self, target: &Path) {
        let container = &mut self.container;
        let folder = container.project_folder.join(&container.workdir);
        if let Ok(inside) = folder.strip_prefix(target) {
            container.workdir = inside.into();
            container.project_folder = lexical(target);
        }
    }

    fn read_key(&mut self, node: Node) -> Result<()> {
        match node.key {
            "containerEnv" => {
                let env = self.map(node)?;
                self.container.container_env.extend(env);
            }
            "remoteEnv" => self.container.remote_env = self.map(node)?,
            "containerUser" => self.container.container_user = self.user(node)?,
            "remoteUser" => self.container.remote_user = self.user(node)?,
            "forwardPorts" | "appPort" => {
                for element in node.elements() {
                    let port = self.text(element)?;
                    self.add_port(element, element.text()?, &port);
                }
            }
            "mounts" => {
                for element in node.elements() {
                    self.read_mount(element)?;
                }
            }
            "runArgs" => self.read_run_arguments(node)?,
            "features" => {
                for feature in node.properties()? {
                    self.container.features.push(feature.key.into());
                    let what = format!("the feature {}", feature.key);
                    self.ignore(feature, &what, "features are not installed");
                }
            }
            "initializeCommand" => self.ignore(node, node.key, "it would run on the host"),
            "postAttachCommand" => self.ignore(node, node.key, "no editor attaches"),
            "hostRequirements" => self.ignore(node, node.key, "the policy sets the resources"),
            "secrets" => self.ignore(node, node.key, "the policy sets the secrets"),
            "overrideCommand" if node.text()? == "true" => {}
            "userEnvProbe" if node.text()? == "none" => {}
            key if COMMANDS.contains(&key)
                || ORDERED_KEYS.contains(&key)
                || KEYS_WITHOUT_EFFECT.contains(&key) => {}
            key => self.ignore(node, key, "it is not supported"),
        }
        Ok(())
    }

    /// Reads a script, a list of arguments, or an object whose values are those.
    fn read_command(&mut self, name: &'static str, node: Node) -> Result<()> {
        let parts = if node.is_object() {
            node.properties()?
        } else {
            vec![node]
        };
        let mut programs = Vec::new();
        for part in parts {
            let words = part.elements().into_iter().map(|word| self.text(word));
            let words = words.collect::<Result<Vec<_>>>()?;
            match &words[..] {
                [] => {}
                [script] if script.trim().is_empty() => {}
                [script] if !part.is_list() => {
                    let script = variables::for_shell(script);
                    programs.push(vec!["/bin/sh".into(), "-c".into(), script]);
                }
                _ => programs.push(words),
            }
        }
        if !programs.is_empty() {
            self.container.commands.push(LifecycleCommand {
                name,
                programs,
                runs_at_each_start: name == "postStartCommand",
            });
        }
        Ok(())
    }

    fn read_mount(&mut self, node: Node) -> Result<()> {
        if !node.is_object() {
            let mount = Mount::parse(&self.text(node)?);
            self.add_mount(node, node.text()?, mount);
            return Ok(());
        }
        let mut mount = Mount::default();
        let mut written = Vec::new();
        for field in node.properties()? {
            mount.set(field.key, &self.text(field)?);
            written.push(format!("{}={}", field.key, field.text()?));
        }
        self.add_mount(node, &written.join(","), mount);
        Ok(())
    }

    /// Reads the flags of `docker run` for variables, ports, mounts and the user.
    fn read_run_arguments(&mut self, list: Node) -> Result<()> {
        let mut words = list.elements().into_iter().peekable();
        while let Some(node) = words.next() {
            let word = node.text()?;
            let (flag, written) = match word.split_once('=') {
                Some(pair) => pair,
                None => {
                    let is_value = |next: &Node| next.text().is_ok_and(|it| !it.starts_with('-'));
                    (word, words.next_if(is_value).map_or(Ok(""), Node::text)?)
                }
            };
            match flag {
                "-e" | "--env" => {
                    let (name, value) = match written.split_once('=') {
                        Some((name, value)) => (name, Some(self.substitute(node, value)?)),
                        None => (written, self.host_variable(node, written)),
                    };
                    let variable = value.map(|value| (name.to_owned(), value));
                    self.container.container_env.extend(variable);
                }
                "-u" | "--user" => {
                    self.container.container_user = Some(self.substitute(node, written)?);
                }
                "-p" | "--publish" => {
                    let port = self.substitute(node, written)?;
                    self.add_port(node, written, &port);
                }
                "-v" | "--volume" => {
                    let mount = Mount::parse_short(&self.substitute(node, written)?);
                    self.add_mount(node, written, mount);
                }
                "--mount" => {
                    let mount = Mount::parse(&self.substitute(node, written)?);
                    self.add_mount(node, written, mount);
                }
                _ if FLAGS_WITHOUT_EFFECT.contains(&flag) => {}
                _ => self.ignore(node, &format!("runArgs {flag}"), "it is not supported"),
            }
        }
        Ok(())
    }

    fn set_image(&mut self, node: Node, image: String) -> Result<()> {
        // A path could name any tar of the user's.
        if image.is_empty() || belljar_images::local_path(&image).is_some() {
            return Err(node
                .invalid("the image must be a name in a registry")
                .into());
        }
        self.container.image = Some(image);
        Ok(())
    }

    fn set_build(&mut self, node: Node, mut build: Build) {
        build.dockerfile = lexical(&build.dockerfile);
        build.context = lexical(&build.context);
        build.target = build.target.filter(|target| !target.is_empty());
        for (what, path) in [
            ("Dockerfile", &build.dockerfile),
            ("context", &build.context),
        ] {
            if !self.is_in_project(path) {
                build.leaves_project = true;
                let path = real_path(path);
                self.widen(node, format!("build with the {what} {}", path.display()));
            }
        }
        self.container.build = Some(build);
    }

    /// Adds a port. `written` is `text` before its variables were replaced.
    fn add_port(&mut self, node: Node, written: &str, text: &str) {
        let Some(port) = parse_port(text) else {
            let reason = "only single TCP ports of the dev container itself are published";
            return self.ignore(node, &format!("the port {written}"), reason);
        };
        if self.container.ports.iter().all(|it| it.guest != port.guest) {
            self.container.ports.push(port);
            let shown = self.with_current_value(written, text);
            self.widen(node, format!("publish {shown}"));
        }
    }

    /// Adds a mount. `written` is its text before its variables were replaced.
    fn add_mount(&mut self, node: Node, written: &str, mount: Mount) {
        let what = format!("the mount on {}", mount.target.display());
        if !mount.is_bind {
            self.ignore(node, &what, "its files stay on the sandbox's own disk");
        } else if mount.source.extension().is_some_and(|it| it == "sock") {
            self.ignore(node, &what, "the host's sockets are never shared");
        } else if !mount.target.is_absolute() {
            self.ignore(node, &what, "the target is not an absolute path");
        } else {
            let source = self.container.workspace.join(mount.source);
            let shown = self.with_current_value(written, &source.to_string_lossy());
            self.widen(node, format!("mount {shown}"));
            self.container.mounts.push(Volume {
                source,
                target: mount.target,
                readonly: mount.readonly,
            });
        }
    }

    /// Returns `written` for the user, with `value` if the host's variables may have chosen that.
    fn with_current_value(&self, written: &str, value: &str) -> String {
        if self.has_host_values && !written.contains(value) {
            format!("{written} (here: {value})")
        } else {
            written.into()
        }
    }

    fn is_in_project(&self, path: &Path) -> bool {
        real_path(path).starts_with(&self.container.workspace)
    }

    fn user(&mut self, node: Node) -> Result<Option<String>> {
        Ok(Some(self.text(node)?).filter(|user| !user.is_empty()))
    }

    /// Reads an object of strings.
    fn map(&mut self, node: Node) -> Result<BTreeMap<String, String>> {
        let properties = node.properties()?.into_iter();
        properties
            .map(|it| Ok((it.key.into(), self.text(it)?)))
            .collect()
    }

    /// Reads a string, and replaces its variables.
    fn text(&mut self, node: Node) -> Result<String> {
        self.substitute(node, node.text()?)
    }

    fn substitute(&mut self, node: Node, text: &str) -> Result<String> {
        let container = &self.container;
        let local = container.workspace.clone();
        let folder = lexical(&container.project_folder.join(&container.workdir));
        let text = variables::substitute(text, &local, &folder, |it| self.host_variable(node, it));
        self.count(node, text)
    }

    fn interpolate(&mut self, node: Node, text: &str) -> Result<String> {
        let text = variables::interpolate(text, |name| self.host_variable(node, name));
        self.count(node, text)
    }

    fn interpolate_map(
        &mut self,
        node: Node,
        map: BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>> {
        map.into_iter()
            .map(|(name, value)| Ok((name, self.interpolate(node, &value)?)))
            .collect()
    }

    /// Returns `text`, unless the values so far are over the limit.
    fn count(&mut self, node: Node, text: String) -> Result<String> {
        self.total_bytes += text.len();
        if self.total_bytes > MAX_TOTAL_BYTES {
            let reason = format!("variables expand to over {} MiB", MAX_TOTAL_BYTES >> 20);
            return Err(node.invalid(reason).into());
        }
        Ok(text)
    }

    /// Returns the host's variable `name`, and lists it among the widenings.
    fn host_variable(&mut self, node: Node, name: &str) -> Option<String> {
        if self.host_variables.insert(name.into()) {
            self.widen(node, format!("the host's variable {name}"));
        }
        let value = (self.host)(name);
        self.has_host_values |= value.is_some();
        value
    }

    fn widen(&mut self, node: Node, setting: String) {
        let notice = Notice::new(NoticeKind::Untrusted, &self.origin(node), setting);
        self.container.widenings.push(notice);
    }

    fn ignore(&mut self, node: Node, what: &str, reason: &str) {
        let text = format!("{what} is left out: {reason}");
        let notice = Notice::new(NoticeKind::Warning, &self.origin(node), text);
        self.container.unsupported.push(notice);
    }

    fn origin(&self, node: Node) -> Origin {
        Origin {
            layer: Layer::Project,
            file: Some(self.container.path.to_string_lossy().into()),
            line: Some(node.line()),
        }
    }
}

/// Resolves `.` and `..` as text, as Docker and the reference implementation do.
fn lexical(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(clean.pop()),
            Component::CurDir => {}
            other => clean.push(other),
        }
    }
    clean
}
