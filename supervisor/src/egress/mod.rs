//! A sandbox's network: the proxy, published ports, host ports, and events about refused
//! connections.
//!
//! All of the guest's outbound traffic (egress) goes through the proxy. A published port is a
//! guest's port that the host can reach, and a host port is the reverse. A placeholder is the fake
//! value that the guest has in place of a secret.

mod control;
mod notices;
mod outbound;
mod ports;
mod stored;

use std::path::PathBuf;
use std::sync::Arc;

use belljar_protocol::{CA_CERTIFICATE, GuestFile, ListenAddress, Network};
pub use belljar_proxy::{AddHost, Answer, Error, SshHost, audit, refused_address};
use belljar_proxy::{Config, Proxy, SSH_AGENT_SOCKET};
use belljar_share::MaskedFiles;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::{Instrument, Span};

pub(crate) use self::control::Controller;
pub use self::control::Watch;
use self::notices::Notices;
use self::ports::{BoundPort, PublishedPorts};
pub(crate) use self::stored::{audit_log, save_alarms, saved_alarms, suggestion};
use crate::error::Result;
use crate::event::{EventSink, RunEvent};
use crate::guest::{EgressHandler, Guest, Stream};
pub use crate::spec::Publish;
use crate::spec::{NetworkOptions, Spec};
use crate::state::OwnedDir;

/// The proxy and the ports of one running sandbox.
pub(crate) struct Egress {
    proxy: Proxy,
    options: NetworkOptions,
    literal_networks: Vec<Network>,
    notices: Notices,
    /// Bound before the guest boots, so that a port which is taken fails the start at once.
    bound: Vec<BoundPort>,
    ports: Arc<PublishedPorts>,
    events: EventSink,
}

impl Egress {
    /// Binds the published ports, and makes the proxy with its certificate and placeholders. Also
    /// stores the policy in the sandbox's directory.
    pub async fn prepare(
        spec: &Spec,
        dir: &OwnedDir,
        masked: Arc<MaskedFiles>,
        events: &EventSink,
    ) -> Result<Self> {
        let options = spec.network.clone();
        let mut config = proxy_config(spec, dir.name().as_str(), audit_log(dir.path()));
        config.limits.audit_bytes = stored::audit_limit(dir.path(), config.limits.audit_bytes)?;
        config.masked = Some(masked);
        let record = spec
            .shares
            .as_ref()
            .and_then(|it| it.download_record.as_ref());
        config.download_record = record.map(|path| spec.dirs.state.join(path));
        if dir.runs_command() {
            config.seed = stored::save_policy(dir.path(), &spec.policy)?;
        }

        let bound = options.published.iter().copied().map(BoundPort::new);
        let elsewhere_if_taken = options.published_if_free.iter().map(|&ports| {
            BoundPort::new(ports).or_else(|_| BoundPort::new(Publish { host: 0, ..ports }))
        });
        let bound = bound.chain(elsewhere_if_taken).collect::<Result<_>>()?;
        let proxy = Proxy::new(config).await?;
        Ok(Self {
            notices: Notices::new(&proxy, events.clone()),
            proxy,
            options,
            literal_networks: outbound::literal_networks(&spec.policy),
            bound,
            ports: Arc::default(),
            events: events.clone(),
        })
    }

    /// Returns the function that gives each of the guest's outbound connections and DNS queries
    /// to the proxy.
    pub fn handler(&self) -> EgressHandler {
        let proxy = self.proxy.clone();
        let span = Span::current();
        Arc::new(move |request, stream| {
            let serve = outbound::serve(proxy.clone(), request, stream);
            tokio::spawn(serve.instrument(span.clone()));
        })
    }

    /// Returns the IPv4 addresses that the rules mention.
    pub fn literal_networks(&self) -> Vec<Network> {
        self.literal_networks.clone()
    }

    /// Returns the certificate of the sandbox's certificate authority.
    pub fn ca_pem(&self) -> String {
        self.proxy.ca_pem().into()
    }

    /// Returns the variables that hold the secrets' placeholders.
    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.proxy.guest_env()
    }

    /// Replaces `text` in the sandbox's logs from now on.
    pub fn keep_out_of_logs(&self, text: &str) {
        self.proxy.keep_out_of_logs(text);
    }

    /// Returns the files that the proxy needs in the guest, such as those with placeholders.
    pub fn guest_files(&self) -> impl Iterator<Item = GuestFile> {
        let files = self.proxy.guest_files().into_iter();
        files.map(|file| GuestFile {
            path: file.path,
            contents: file.contents,
        })
    }

    /// Starts reporting refusals, and serving the published ports, the host ports and the SSH
    /// agent. The guest must have been set up.
    pub async fn attach(&mut self, guest: &Guest, tasks: &mut JoinSet<()>) -> Result<()> {
        tasks.spawn(self.notices.follow().in_current_span());
        for bound in self.bound.drain(..) {
            let ports = self.ports.serve(bound, guest.clone());
            self.events.send(RunEvent::PortPublished(ports));
        }
        for &port in &self.options.host_ports {
            let connections = guest.listen(ListenAddress::Port(port)).await?;
            let serve = move |proxy: Proxy, stream| async move {
                outbound::confirm_and_serve(proxy.open_host_port(port).await, stream).await
            };
            tasks.spawn(serve_each(connections, self.proxy.clone(), serve).in_current_span());
        }
        if !self.options.ssh_hosts.is_empty() {
            let connections = guest
                .listen(ListenAddress::Socket(SSH_AGENT_SOCKET.into()))
                .await?;
            let serve = |proxy: Proxy, stream| async move { proxy.serve_ssh_agent(stream).await };
            tasks.spawn(serve_each(connections, self.proxy.clone(), serve).in_current_span());
        }
        Ok(())
    }

    /// Returns the handler for the control socket's requests about the network.
    pub fn controller(&self, guest: Guest) -> Controller {
        Controller {
            proxy: self.proxy.clone(),
            ports: Arc::clone(&self.ports),
            guest,
        }
    }

    /// Reports the last refusals, and returns the proxy's summary of what went wrong in the run,
    /// such as refused and failed connections. Call it once the VM has exited.
    pub fn finish(&self) -> audit::Alarms {
        let alarms = self.proxy.finish();
        self.notices.flush();
        alarms
    }
}

/// Runs `serve` in a new task for each connection. Dropping this future aborts those tasks.
async fn serve_each<F>(
    mut connections: mpsc::Receiver<Stream>,
    proxy: Proxy,
    serve: impl Fn(Proxy, Stream) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    while let Some(stream) = connections.recv().await {
        tasks.spawn(serve(proxy.clone(), stream).in_current_span());
        while tasks.try_join_next().is_some() {}
    }
}

/// Returns the configuration of the proxy for `spec`, with a random seed.
pub(crate) fn proxy_config(spec: &Spec, sandbox: &str, audit_log: PathBuf) -> Config {
    let mut config = Config::new(sandbox, spec.policy.clone(), audit_log);
    config.guest_ca_file = CA_CERTIFICATE.into();
    config.env.clone_from(&spec.proxy_env.0);
    config.add_hosts.clone_from(&spec.network.add_hosts);
    config.host_ports.clone_from(&spec.network.host_ports);
    config.ssh_hosts.clone_from(&spec.network.ssh_hosts);
    config
}
