//! Firecracker's configuration file.

use serde_json::{Value, json};

use crate::backend::KERNEL_ARGUMENTS;

/// The path of Firecracker's own vsock socket. When the guest connects to a port, Firecracker
/// connects to the path that [`socket_for`] derives from this one. The path is relative, so it can
/// never be too long for a socket address.
const SOCKET: &str = "vsock";
/// The guest's vsock address. The numbers below 3 are reserved.
const GUEST_CID: u32 = 3;

/// Kernel arguments that skip the slow probe of the keyboard controller, which Firecracker has only
/// for resets.
const NO_KEYBOARD: &str = "i8042.nokbd i8042.noaux";

/// Returns the path to which Firecracker connects when the guest connects to `port`.
pub fn socket_for(port: u32) -> String {
    format!("{SOCKET}_{port}")
}

/// A VM's size, and the paths of its files as Firecracker sees them.
pub struct Config {
    pub kernel: String,
    pub initramfs: String,
    pub root_disk: String,
    pub scratch_disk: String,
    pub cpus: u32,
    pub memory_mib: u64,
}

impl Config {
    /// Returns the contents of the file for `--config-file`. The VM has no network device.
    pub fn to_json(&self) -> Value {
        // The guest agent mounts the root, so neither disk is a root device. Without `Writeback`,
        // Firecracker ignores the guest's flushes.
        let drive = |id: &str, path: &str, is_read_only: bool| {
            json!({
                "drive_id": id,
                "path_on_host": path,
                "is_read_only": is_read_only,
                "is_root_device": false,
                "cache_type": "Writeback",
            })
        };
        json!({
            "boot-source": {
                "kernel_image_path": self.kernel,
                "initrd_path": self.initramfs,
                "boot_args": format!("{KERNEL_ARGUMENTS} {NO_KEYBOARD}"),
            },
            "machine-config": { "vcpu_count": self.cpus, "mem_size_mib": self.memory_mib },
            "drives": [
                drive("root", &self.root_disk, true),
                drive("scratch", &self.scratch_disk, false),
            ],
            "vsock": { "guest_cid": GUEST_CID, "uds_path": SOCKET },
            "entropy": {},
            "balloon": { "amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The configuration names the given files, and has neither a network nor a metadata service.
    #[test]
    fn config_has_no_network() {
        let config = Config {
            kernel: "k".into(),
            initramfs: "i".into(),
            root_disk: "r".into(),
            scratch_disk: "s".into(),
            cpus: 3,
            memory_mib: 640,
        }
        .to_json();
        let mut sections: Vec<_> = config.as_object().unwrap().keys().collect();
        sections.sort();
        let expected = "balloon boot-source drives entropy machine-config vsock";
        assert!(sections.into_iter().eq(expected.split(' ')));
        for (pointer, value) in [
            ("/boot-source/kernel_image_path", json!("k")),
            ("/boot-source/initrd_path", json!("i")),
            ("/machine-config/vcpu_count", json!(3)),
            ("/machine-config/mem_size_mib", json!(640)),
            ("/drives/0/path_on_host", json!("r")),
            ("/drives/0/is_read_only", json!(true)),
            ("/drives/1/path_on_host", json!("s")),
            ("/drives/1/is_read_only", json!(false)),
            ("/drives/1/cache_type", json!("Writeback")),
            ("/vsock/uds_path", json!("vsock")),
        ] {
            assert_eq!(config.pointer(pointer), Some(&value), "{pointer}");
        }
        assert_eq!(socket_for(1024), "vsock_1024");
    }
}
