//! Where devices are in the PCI tree, as sysfs shows it.

use std::fs;
use std::path::{Path, PathBuf};

/// Where the real sysfs is. Tests pass a fake tree instead.
pub const SYSFS: &str = "/sys";

/// What traffic between two devices crosses, nearest first. The names are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// At most one PCI switch.
    Pix,
    /// Several switches, and no host bridge.
    Pxb,
    /// A host bridge, within one NUMA node.
    Phb,
    /// The link between NUMA nodes.
    Sys,
}

/// Between the devices at two addresses, each `domain << 32 | bus << 16 | device`. `None` if sysfs lacks either.
pub fn distance(sysfs: &Path, a: u64, b: u64) -> Option<Distance> {
    Some(Location::of_address(sysfs, a)?.distance(&Location::of_address(sysfs, b)?))
}

/// How many NVIDIA GPUs have a lower address than this device. `None` if sysfs lacks it.
pub(crate) fn gpus_before(sysfs: &Path, address: u64) -> Option<usize> {
    let own = Location::of_address(sysfs, address)?;
    let is_earlier_gpu = |device: &PathBuf| {
        device.file_name() < own.path.file_name()
            && attribute(device, "vendor").as_deref() == Some("0x10de")
            && attribute(device, "class").is_some_and(|class| class.starts_with("0x03"))
    };
    let devices = sysfs.join("bus/pci/devices").read_dir().ok()?.flatten();
    Some(devices.map(|entry| entry.path()).filter(is_earlier_gpu).count())
}

/// A device's place in the tree.
#[derive(Clone, Debug)]
pub struct Location {
    /// The device's folder. The folders above it are its bridges.
    path: PathBuf,
    /// The upstream ports of the switches above it, from the top.
    switches: Vec<PathBuf>,
    numa_node: Option<u32>,
}

impl Location {
    /// Of function 0 at `domain << 32 | bus << 16 | device`.
    pub fn of_address(sysfs: &Path, address: u64) -> Option<Self> {
        let (domain, bus, device) = (address >> 32, (address >> 16) as u16, address as u16);
        Self::of_path(&sysfs.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0")))
    }

    /// Of the PCI device whose folder is `path` or holds it, such as `/sys/class/net/eth0`.
    pub fn of_path(path: &Path) -> Option<Self> {
        let path = fs::canonicalize(path).ok()?;
        let functions = path.ancestors().skip_while(|path| !is_function(path));
        let mut chain: Vec<&Path> = functions.take_while(|path| is_function(path)).collect();
        chain.reverse();
        let (&path, bridges) = chain.split_last()?;
        // The root port comes first, and then an upstream and a downstream port for each switch.
        let mut switches: Vec<_> = bridges.iter().skip(1).step_by(2).map(PathBuf::from).collect();
        switches.dedup_by(|lower, upper| is_broadcom_pex(lower) && is_broadcom_pex(upper));
        let numa_node = attribute(path, "numa_node").and_then(|node| node.parse().ok());
        Some(Self { path: path.into(), switches, numa_node })
    }

    /// In GB/s each way. It takes the highest signalling rate, since an idle device lowers that.
    pub fn link_bandwidth(&self) -> Option<f64> {
        let number = |name| attribute(&self.path, name)?.split(' ').next()?.parse::<f64>().ok();
        Some(number("max_link_speed")? * number("current_link_width")? / 8.0)
    }

    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self.switches.iter().zip(&other.switches).take_while(|(a, b)| a == b).count();
        if self.path.with_extension("") == other.path.with_extension("") {
            // They are functions of one card.
            Distance::Pix
        } else if shared == 0 {
            if self.numa_node == other.numa_node { Distance::Phb } else { Distance::Sys }
        } else if shared == self.switches.len().max(other.switches.len()) {
            Distance::Pix
        } else {
            Distance::Pxb
        }
    }
}

/// Whether the folder has a name like `0000:18:00.0`.
fn is_function(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let fields: Vec<_> = name.split([':', '.']).collect();
    fields.len() == 4 && fields.iter().all(|field| u32::from_str_radix(field, 16).is_ok())
}

/// One such chip shows itself as two levels of switches.
fn is_broadcom_pex(switch: &Path) -> bool {
    attribute(switch, "vendor").as_deref() == Some("0x1000")
        && matches!(attribute(switch, "device").as_deref(), Some("0xc010" | "0xc030"))
}

fn attribute(device: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(device.join(name)).ok()?.trim().to_owned())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Adds a device below bridges with these bus numbers, and returns its address.
    pub(crate) fn add(sysfs: &Path, buses: &[u8], numa_node: i32) -> u64 {
        let mut path = sysfs.join(format!("devices/pci0000:{:02x}", buses[0]));
        path.extend(buses.iter().map(|bus| format!("0000:{bus:02x}:00.0")));
        let index = sysfs.join("bus/pci/devices");
        [&path, &index].into_iter().try_for_each(fs::create_dir_all).unwrap();
        fs::write(path.join("numa_node"), format!("{numa_node}\n")).unwrap();
        std::os::unix::fs::symlink(&path, index.join(path.file_name().unwrap())).unwrap();
        u64::from(buses[buses.len() - 1]) << 16
    }

    #[test]
    fn distances_follow_the_tree() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path();
        let gpu = add(sysfs, &[0x10, 0x11, 0x12, 0x13], 0);
        let nested = add(sysfs, &[0x10, 0x11, 0x16, 0x17, 0x18, 0x19], 0);
        for (other, expected) in [
            (gpu, Some(Distance::Pix)),
            (add(sysfs, &[0x10, 0x11, 0x14, 0x15], 0), Some(Distance::Pix)),
            (nested, Some(Distance::Pxb)),
            (add(sysfs, &[0x20, 0x21, 0x22, 0x23], 0), Some(Distance::Phb)),
            (add(sysfs, &[0x30, 0x31], 0), Some(Distance::Phb)),
            (add(sysfs, &[0xa0, 0xa1], 1), Some(Distance::Sys)),
            (0xff << 16, None),
        ] {
            assert_eq!(distance(sysfs, gpu, other), expected, "{other:x}");
            assert_eq!(distance(sysfs, other, gpu), expected, "{other:x}");
        }
        let upper = sysfs.join("devices/pci0000:10/0000:10:00.0/0000:11:00.0");
        for switch in [upper.join("0000:16:00.0/0000:17:00.0"), upper] {
            fs::write(switch.join("vendor"), "0x1000\n").unwrap();
            fs::write(switch.join("device"), "0xc030\n").unwrap();
        }
        assert_eq!(distance(sysfs, gpu, nested), Some(Distance::Pix));
    }
}
