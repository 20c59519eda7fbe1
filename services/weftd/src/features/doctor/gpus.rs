//! Judges whether adapters can reach the GPUs' memory directly. It does no I/O.

use weft_base::{findings::Report, text::counted};
use weft_host::gpus::{Gpus, PeerMemory};

weft_base::findings! {
    pub(super) enum GpuFinding {
        /// NVIDIA's proprietary driver is loaded without a peer-memory module, so GPU traffic is copied
        /// through the host's memory.
        NoPeerMemory = "gpu.no_peer_memory", Warning, "load nvidia_peermem, or use NVIDIA's open kernel module";
        /// ACS on a PCIe switch sends the traffic between a GPU and an adapter through the CPU.
        Acs = "gpu.acs", Warning, "unless the node runs virtual machines, turn ACS off in the firmware's settings or with `setpci`";
    }
}

pub(super) fn check(report: &mut Report, Gpus { peer_memory, switch_ports }: &Gpus) {
    match peer_memory {
        None => {}
        Some(PeerMemory::Module) => report.pass("GPU memory", "the peer-memory module is loaded"),
        Some(PeerMemory::DmaBuf) => report.pass("GPU memory", "the open driver offers DMA-BUF"),
        Some(PeerMemory::Missing) => {
            report.find(GpuFinding::NoPeerMemory, "", "adapters cannot register GPU memory");
        }
    }
    let redirecting = switch_ports.iter().filter(|port| port.redirects == Some(true));
    let redirecting: Vec<_> = redirecting.map(|port| port.address.as_str()).collect();
    if !redirecting.is_empty() {
        let message = format!("ACS redirects peer-to-peer traffic at {}", redirecting.join(", "));
        report.find(GpuFinding::Acs, "", message);
    } else if switch_ports.iter().any(|port| port.redirects.is_none()) {
        report.skip("ACS", "reading it needs CAP_SYS_ADMIN; run `weftd --check` as root");
    } else if !switch_ports.is_empty() {
        report.pass("ACS", format!("off at {}", counted(switch_ports.len() as u64, "switch port")));
    }
}
