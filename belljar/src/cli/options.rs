//! The options that describe a sandbox, which `run` and `policy` share.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use belljar::images::KernelChoice;
use belljar::policy::{Document, Layer, Notice, Policy, Size, Span};
use belljar::{Builder, Dirs, Reporter, Sandbox, Vmm, config, printable};
use clap::Args;

use crate::{network, policy, workspace};

#[derive(Args)]
pub struct SandboxOptions {
    #[command(flatten, next_help_heading = "Network")]
    pub network: network::Flags,
    #[command(flatten, next_help_heading = "Files")]
    pub files: workspace::Flags,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: policy::Flags,
    #[command(flatten, next_help_heading = "Command")]
    pub process: ProcessFlags,
    #[command(flatten, next_help_heading = "Image")]
    image: ImageFlags,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineFlags,
}

#[derive(Args)]
pub struct ProcessFlags {
    /// Set a variable in the guest. Without a value, pass the host's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables in this file
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Start in this directory of the guest [default: the workspace]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Run as this user, by name or number [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
}

#[derive(Args)]
struct ImageFlags {
    /// A registry reference, oci:DIR, or the path of a tar [default: base]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Give the guest a Docker engine of its own, whose containers are under the same rules
    #[arg(long)]
    docker: bool,
}

#[derive(Args)]
pub struct MachineFlags {
    /// stock, tuned, or the path of a kernel [default: tuned once it is built]
    #[arg(long)]
    kernel: Option<KernelChoice>,
    /// The back end: auto, kvm, qemu or firecracker
    #[arg(long, default_value = "auto")]
    vmm: Vmm,
    /// The guest's CPUs [default: up to 4, or 1 under emulation]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// The guest's memory [default: 2G]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of the guest's own disk [default: 20G]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// Stop the command after this long, and exit with 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Do not confine the machine process, on a host that has no Landlock
    #[arg(long)]
    no_jail: bool,
    /// Boot the guest, and share no memory with others that start from a template
    #[arg(long)]
    no_template: bool,
}

impl SandboxOptions {
    /// The layer of policy that the flags make.
    pub fn document(&self) -> Result<Document> {
        let mut document = Document::default();
        document.image = self.image.image.clone().map(Into::into);
        document.docker = self.image.docker.then(|| true.into());
        self.machine.write(&mut document);
        self.network.write(&mut document)?;
        self.files.write(&mut document)?;
        self.policy.write(&mut document)?;
        Ok(document)
    }

    /// The policy that the files and the flags give in the current directory.
    pub fn load_policy(&self) -> Result<(Policy, Vec<Notice>)> {
        let workspace = std::env::current_dir().context("cannot find the current directory")?;
        let (mut policy, notices) = config::load(
            &Dirs::from_env()?,
            &workspace,
            &self.policy.files,
            self.document()?,
        )?;
        // A guest that added a bare name to one would get that variable of the host's next time.
        for path in &self.process.env_file {
            config::hold_file(&mut policy, &workspace, path, Layer::Flags);
        }
        Ok((policy, notices))
    }

    pub fn builder(&self, reporter: Arc<dyn Reporter>) -> Result<Builder> {
        let (policy, notices) = self.load_policy()?;
        for line in config::summarise(&notices) {
            reporter.notice(&line);
        }
        let builder = Sandbox::builder().policy(policy).reporter(reporter);
        let mut builder = self.machine.apply(builder);
        for (name, value) in self.process.variables()? {
            builder = builder.env(name, value);
        }
        if let Some(directory) = &self.process.workdir {
            builder = builder.workdir(directory);
        }
        if let Some(user) = &self.process.user {
            builder = builder.user(user);
        }
        self.network.apply(self.files.apply(builder)?)
    }
}

impl MachineFlags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) {
        document.resources.cpus = self.cpus.map(Into::into);
        document.resources.memory = self.memory.map(Into::into);
        document.resources.disk = self.disk.map(Into::into);
        document.resources.timeout = self.timeout.map(Into::into);
    }

    /// Applies the flags that are not.
    pub fn apply(&self, builder: Builder) -> Builder {
        let kernel = self.kernel.clone().unwrap_or_default();
        let builder = builder.vmm(self.vmm).kernel(kernel);
        builder.jail(!self.no_jail).template(!self.no_template)
    }
}

impl ProcessFlags {
    /// The variables of the files, then those of `-e`. One that the host lacks is left out.
    pub fn variables(&self) -> Result<Vec<(OsString, OsString)>> {
        let mut named: Vec<(OsString, Option<OsString>)> = Vec::new();
        for path in &self.env_file {
            named.extend(
                config::env_file(path)?
                    .into_iter()
                    .map(|(name, value)| (name.into(), value.map(Into::into))),
            );
        }
        for flag in &self.env {
            let mut parts = flag
                .as_bytes()
                .splitn(2, |byte| *byte == b'=')
                .map(|part| OsStr::from_bytes(part).to_owned());
            let name = parts.next().unwrap_or_default();
            ensure!(
                !name.is_empty(),
                "`-e {}` names no variable. Write -e NAME=VALUE",
                printable(flag)
            );
            named.push((name, parts.next()));
        }
        let with_value = |(name, value): (OsString, Option<OsString>)| {
            let value = value.or_else(|| std::env::var_os(&name))?;
            Some((name, value))
        };
        Ok(named.into_iter().filter_map(with_value).collect())
    }
}
