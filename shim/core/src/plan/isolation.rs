//! Whether a container was denied a network, which `[defaults]` must then not give it.

use gpushim_config::Net;

use super::draft::Draft;
use crate::container::{Container, kubernetes};
use crate::facts::network::{DockerNetwork, Interface, Namespace, Network};

/// Whether the container must get no RDMA device and no interface from `[defaults]`.
pub fn withholds_defaults(draft: &mut Draft) -> bool {
    const SUBJECT: &str = "no network from [defaults]";
    let Draft { config, container, request, facts, .. } = *draft;
    // A user who asks for an interface wants a network, whatever the engine was told.
    let asks_for_network = request.net.as_ref().is_some_and(|net| net.value != Net::None);
    // The network is not probed on a host where the defaults have nothing to give.
    let Some(network) = &facts.network else { return false };
    if asks_for_network || !config.defaults.give_network() {
        return false;
    }
    if let Some(DockerNetwork::Unknown(cause)) = &network.docker {
        let reason = format!(
            "cannot tell whether Docker gave the container a network: {cause}; ask for one with \
             gpushim/rdma and gpushim/net"
        );
        draft.warn(SUBJECT, reason);
        return true;
    }
    let is_denied = is_denied(container, network);
    if is_denied {
        draft.note(SUBJECT, "the container was started with no network");
    }
    is_denied
}

fn is_denied(container: &Container, network: &Network) -> bool {
    match &network.namespace {
        // enroot makes an empty namespace before it runs its hooks, which take that for the host's.
        Namespace::Host => has_only_loopback(&network.interfaces),
        Namespace::Joined(links) => has_only_loopback(links),
        Namespace::New => {
            network.docker == Some(DockerNetwork::Denied)
                || is_denied_by_podman(container)
                || is_denied_by_nerdctl(container)
        }
    }
}

/// The kernel's tunnel devices are in every namespace, but are down and have no address. The list is
/// empty if the namespace could not be read.
fn has_only_loopback(links: &[Interface]) -> bool {
    let is_connected = |link: &Interface| link.name != "lo" && (link.up || link.address.is_some());
    !links.is_empty() && !links.iter().any(is_connected)
}

/// Podman leaves the namespace to the runtime both for `--network none` and where it will connect the
/// container later. Only in the second case does it mount a `resolv.conf` of its own.
fn is_denied_by_podman(container: &Container) -> bool {
    let bundle = &container.bundle;
    let is_podmans = bundle.annotations.get("io.container.manager").is_some_and(|m| m == "libpod");
    let resolver = bundle.mount_at("/etc/resolv.conf");
    is_podmans && !resolver.is_some_and(|mount| mount.source.ends_with("userdata/resolv.conf"))
}

/// nerdctl lists the networks that its hook will connect, as a JSON array.
fn is_denied_by_nerdctl(container: &Container) -> bool {
    let networks = container.bundle.annotations.get("nerdctl/networks");
    let networks = networks.and_then(|list| serde_json::from_str::<Vec<String>>(list).ok());
    networks.is_some_and(|names| names == ["none"])
}

/// Whether the container joins another's network namespace, as with `--network container:NAME`. The
/// namespace of a pod, whether Kubernetes' or Podman's, is made to be shared.
pub fn joins_another_container(container: &Container) -> bool {
    let bundle = &container.bundle;
    let is_in_pod = kubernetes::is_pod(bundle)
        || bundle.annotations.contains_key("io.kubernetes.cri-o.SandboxID");
    !is_in_pod && bundle.namespace("network").is_some_and(|joined| joined.path.starts_with("/proc"))
}
