//! A sandbox's way out and its ways in: the proxy, ports, and what the user hears of them.

mod control;
mod notices;
mod ports;
mod sources;
mod stored;

use std::sync::Arc;

use belljar_policy::{Forbidden, Layer, Sourced};
use belljar_protocol::{GuestFile, ListenAddress};
pub use belljar_proxy::{AddHost, Answer, Error, SshHost, audit, refused_address};
use belljar_proxy::{Config, Proxy, SSH_AGENT_SOCKET};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use self::control::Watch;
pub(crate) use self::control::{Controller, Request};
use self::notices::Notices;
pub use self::ports::Publish;
use self::ports::{Bound, Ports};
pub(crate) use self::sources::withhold;
use crate::guest::{EgressHandler, Guest};
use crate::start::{Context, permit};
use crate::{Builder, Result, Stream};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    add_hosts: Vec<AddHost>,
    published: Vec<Publish>,
    host_ports: Vec<u16>,
    ssh_hosts: Vec<SshHost>,
}

impl Options {
    /// The part that a build step gets.
    pub fn for_step(&self) -> Self {
        Self {
            add_hosts: self.add_hosts.clone(),
            ..Self::default()
        }
    }
}

impl Builder {
    /// Gives a name an address without looking it up or checking it. This allows nothing.
    pub fn add_host(mut self, host: AddHost) -> Self {
        self.launch.options.network.add_hosts.push(host);
        self
    }

    /// Makes a port of the guest reachable on the host's loopback.
    pub fn publish(mut self, ports: Publish) -> Self {
        self.launch.options.network.published.push(ports);
        self
    }

    /// Makes a port of the host's loopback reachable on the guest's.
    pub fn host_port(mut self, port: u16) -> Self {
        let ports = &mut self.launch.options.network.host_ports;
        ports.extend(Some(port).filter(|port| !ports.contains(port)));
        self
    }

    /// Allows SSH to a server, and has the host's SSH agent sign logins to it.
    pub fn ssh(mut self, host: SshHost) -> Self {
        self.launch.options.network.ssh_hosts.push(host);
        self
    }
}

/// The proxy and the ports of one running sandbox.
pub(crate) struct Egress {
    proxy: Proxy,
    options: Options,
    notices: Notices,
    /// Bound before the guest boots, so that a port which is taken fails the start at once.
    bound: Vec<Bound>,
    ports: Arc<Ports>,
}

impl Egress {
    pub async fn prepare(context: &Context<'_>) -> Result<Self> {
        let options = context.options.network.clone();
        let mut policy = context.options.policy.clone();
        if !options.add_hosts.is_empty() {
            permit(&policy, Forbidden::AddHost, "--add-host")?;
        }
        if !options.host_ports.is_empty() {
            permit(&policy, Forbidden::HostPorts, "--host-port")?;
        }
        policy
            .network
            .allow
            .extend(options.ssh_hosts.iter().map(|host| Sourced {
                value: host.rule(),
                origin: Layer::Flags.into(),
            }));
        let mut config = Config::new(
            context.name.as_str(),
            policy,
            context.dir.join(stored::AUDIT_LOG),
        );
        config.seed = stored::keep(context.dir, &config.policy)?;
        config.add_hosts.clone_from(&options.add_hosts);
        let mirrors = config.policy.mirrors.loopback.iter();
        config
            .add_hosts
            .extend(mirrors.map(|(name, address)| AddHost {
                name: name.clone(),
                ip: address.ip(),
                port: Some(address.port()),
            }));
        config.host_ports.clone_from(&options.host_ports);
        config.ssh_hosts.clone_from(&options.ssh_hosts);
        sources::keep_from_guest(context.options, &mut config)?;

        let bound = options
            .published
            .iter()
            .map(|&ports| Bound::new(ports))
            .collect::<Result<_>>()?;
        let proxy = Proxy::new(config).await?;
        let notices = Notices::new(&proxy, Arc::clone(context.reporter));
        Ok(Self {
            proxy,
            options,
            notices,
            bound,
            ports: Arc::default(),
        })
    }

    pub fn handler(&self) -> EgressHandler {
        let proxy = self.proxy.clone();
        Arc::new(move |host, port, stream| {
            let proxy = proxy.clone();
            tokio::spawn(async move { proxy.serve(&host, port, stream).await });
        })
    }

    pub fn ca_pem(&self) -> String {
        self.proxy.ca_pem().into()
    }

    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.proxy.guest_env()
    }

    pub fn guest_files(&self) -> impl Iterator<Item = GuestFile> {
        let files = self.proxy.guest_files().into_iter();
        files.map(|file| GuestFile {
            path: file.path,
            contents: file.contents,
        })
    }

    /// Starts what runs beside a guest that has been set up.
    pub async fn attach(&mut self, guest: &Guest, tasks: &mut JoinSet<()>) -> Result<()> {
        tasks.spawn(self.notices.follow());
        for bound in self.bound.drain(..) {
            let Publish { host, guest: port } = self.ports.serve(bound, guest.clone());
            self.notices
                .say(&format!("the guest's port {port} is at 127.0.0.1:{host}"));
        }
        self.ports.attach(guest);
        for &port in &self.options.host_ports {
            let connections = guest.listen(ListenAddress::Port(port)).await?;
            let serve = move |proxy: Proxy, stream| async move {
                proxy.serve_host_port(port, stream).await
            };
            tasks.spawn(serve_each(connections, self.proxy.clone(), serve));
        }
        if !self.options.ssh_hosts.is_empty() {
            let connections = guest
                .listen(ListenAddress::Socket(SSH_AGENT_SOCKET.into()))
                .await?;
            let serve = |proxy: Proxy, stream| async move { proxy.serve_ssh_agent(stream).await };
            tasks.spawn(serve_each(connections, self.proxy.clone(), serve));
        }
        Ok(())
    }

    pub fn controller(&self) -> Controller {
        Controller {
            proxy: self.proxy.clone(),
            ports: Arc::clone(&self.ports),
        }
    }

    /// Called once the machine has gone.
    pub fn finish(&self) -> audit::Alarms {
        let alarms = self.proxy.finish();
        self.notices.flush();
        alarms
    }
}

async fn serve_each<F>(
    mut connections: mpsc::Receiver<Stream>,
    proxy: Proxy,
    serve: impl Fn(Proxy, Stream) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut open = JoinSet::new();
    while let Some(stream) = connections.recv().await {
        open.spawn(serve(proxy.clone(), stream));
        while open.try_join_next().is_some() {}
    }
}
