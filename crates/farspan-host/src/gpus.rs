//! The GPUs that this process may use, found without loading a vendor's library.

use farspan_plan::Gpu;
use serde::{Deserialize, Serialize};

use crate::System;

/// A node's GPUs, and how a process is confined to some of them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpus {
    /// The variable that lists the visible ones, such as `CUDA_VISIBLE_DEVICES`.
    pub variable: String,
    /// The devices.
    pub devices: Vec<Gpu>,
}

/// A device that can be opened. Vendors' libraries number those, and skip the rest.
struct Device {
    uuid: Option<String>,
    numa: Option<u32>,
}

impl System {
    /// The GPUs that can be opened and that the variables, read through `var`, do not hide.
    pub fn gpus(&self, var: &dyn Fn(&str) -> Option<String>) -> Gpus {
        let vendors = [
            ("CUDA_VISIBLE_DEVICES", self.nvidia()),
            ("ROCR_VISIBLE_DEVICES", self.amd()),
            ("ZE_AFFINITY_MASK", Vec::new()),
        ];
        // Slurm sets every vendor's variable, so hardware that was seen comes first.
        let seen = vendors.iter().find(|(_, devices)| !devices.is_empty());
        let named = || vendors.iter().find(|(variable, _)| var(variable).is_some());
        let Some((variable, devices)) = seen.or_else(named) else { return Gpus::default() };
        let ids: Vec<String> = match var(variable) {
            None => (0..devices.len()).map(|index| index.to_string()).collect(),
            Some(list) => list
                .split(',')
                .map(str::trim)
                .take_while(|id| !id.is_empty() && !id.starts_with('-') && *id != "NoDevFiles")
                .map(String::from)
                .collect(),
        };
        let describe = |(index, id): (u32, String)| {
            let by_uuid =
                |device: &&Device| device.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(&id));
            let device = match id.parse::<usize>() {
                Ok(position) => devices.get(position),
                Err(_) => devices.iter().find(by_uuid),
            };
            Gpu { index, numa: device.and_then(|device| device.numa), id }
        };
        Gpus { variable: variable.to_string(), devices: (0..).zip(ids).map(describe).collect() }
    }

    fn nvidia(&self) -> Vec<Device> {
        let device = |address: String| {
            let info = self.read(format!("/proc/driver/nvidia/gpus/{address}/information"))?;
            let value = |key| {
                info.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_string()))
            };
            self.device(
                &address,
                &format!("/dev/nvidia{}", value("Device Minor:")?),
                value("GPU UUID:"),
            )
        };
        self.list("/proc/driver/nvidia/gpus").into_iter().filter_map(device).collect()
    }

    fn amd(&self) -> Vec<Device> {
        let device = |address: String| {
            let nodes = self.list(format!("/sys/bus/pci/devices/{address}/drm"));
            let render = nodes.iter().find(|name| name.starts_with("renderD"))?;
            self.device(&address, &format!("/dev/dri/{render}"), None)
        };
        self.list("/sys/bus/pci/drivers/amdgpu").into_iter().filter_map(device).collect()
    }

    fn device(&self, address: &str, file: &str, uuid: Option<String>) -> Option<Device> {
        // Unlike opening it, this does not wake the GPU; a devices cgroup refuses both.
        let read_write = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
        rustix::fs::access(self.path(file), read_write).ok()?;
        let numa = self.read(format!("/sys/bus/pci/devices/{address}/numa_node"));
        Some(Device { uuid, numa: numa.and_then(|numa| numa.trim().parse().ok()) })
    }
}
