//! Which core and NUMA node each CPU belongs to.

use std::collections::HashMap;

use farspan_plan::Cpu;
use farspan_plan::hostlist::expand_numbers;

use crate::System;

impl System {
    /// The CPUs of `mask`, sorted by NUMA node and core.
    pub fn cpus(&self, mask: &[u32]) -> Vec<Cpu> {
        let numbers = |path: String| self.read(path).and_then(|list| expand_numbers(&list).ok());
        let mut numa_of = HashMap::new();
        for numa in numbers("/sys/devices/system/node/online".into()).unwrap_or_default() {
            let cpus = numbers(format!("/sys/devices/system/node/node{numa}/cpulist"));
            numa_of.extend(cpus.into_iter().flatten().map(|cpu| (cpu, numa)));
        }
        let mut core_of = HashMap::new();
        let describe = |&id: &u32| {
            if !core_of.contains_key(&id) {
                let path = format!("/sys/devices/system/cpu/cpu{id}/topology/thread_siblings_list");
                let threads = numbers(path).unwrap_or_default();
                core_of.extend(threads.iter().map(|&thread| (thread, threads[0])));
            }
            let core = core_of.get(&id).copied().unwrap_or(id);
            Cpu { numa: numa_of.get(&id).copied().unwrap_or(0), core, id }
        };
        let mut cpus: Vec<Cpu> = mask.iter().map(describe).collect();
        cpus.sort_unstable();
        cpus
    }
}
