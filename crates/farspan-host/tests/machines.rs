//! Machines that the test machine is not, written as trees of files.

use farspan_host::System;
use farspan_plan::Size;

fn machine(files: &[(&str, &str)]) -> (tempfile::TempDir, System) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    let system = System::at(root.path());
    (root, system)
}

const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal:  8388608 kB\nMemAvailable:  4194304 kB");

#[test]
fn cgroup_v1_has_its_limit_above_the_leaf() {
    let (_root, system) = machine(&[
        MEMINFO,
        ("proc/self/cgroup", "5:cpuset:/other\n4:memory:/slurm/job_1/task_0\n0::/"),
        (
            "proc/self/mountinfo",
            "30 1 0:1 / /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n31 1 0:2 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        ),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"),
        ("sys/fs/cgroup/memory/slurm/job_1/memory.limit_in_bytes", "209715200"),
        ("sys/fs/cgroup/memory/slurm/job_1/memory.max_usage_in_bytes", "104857600"),
        ("sys/fs/cgroup/memory/slurm/job_1/task_0/memory.limit_in_bytes", "9223372036854771712"),
        (
            "sys/fs/cgroup/memory/slurm/job_1/task_0/memory.oom_control",
            "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
        ),
    ]);
    let ((limits, available), cgroup) = (system.memory(), system.memory_cgroup().unwrap());
    assert_eq!(
        (limits.cgroup, limits.physical, available),
        (Some(Size::mib(200)), Size::mib(8192), Some(Size::mib(4096)))
    );
    assert_eq!((cgroup.peak(), cgroup.oom_kills()), (Some(Size::mib(100)), Some(2)));
}

#[test]
fn cgroup_v2_in_a_container_has_the_containers_limit_for_physical_memory() {
    let (_root, system) = machine(&[
        MEMINFO,
        ("proc/self/cgroup", "0::/pod/job/step/task"),
        ("proc/self/mountinfo", "31 1 0:2 /pod /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate"),
        ("sys/fs/cgroup/memory.max", "2147483648"),
        ("sys/fs/cgroup/job/memory.max", "1073741824"),
        ("sys/fs/cgroup/job/memory.peak", "1048576"),
        ("sys/fs/cgroup/job/step/memory.max", "max"),
        ("sys/fs/cgroup/job/step/memory.events", "oom 5\noom_kill 1\noom_group_kill 0"),
        ("sys/fs/cgroup/job/step/task/cgroup.procs", "1"),
    ]);
    let ((limits, _), cgroup) = (system.memory(), system.memory_cgroup().unwrap());
    assert_eq!((limits.cgroup, limits.physical), (Some(Size::mib(1024)), Size::mib(2048)));
    assert_eq!((cgroup.peak(), cgroup.oom_kills()), (Some(Size::mib(1)), Some(1)));
}

#[test]
fn cgroup_v2_throttles_past_a_limit_of_its_own() {
    for (used, throttled) in [(1000, false), (1005, false), (1020, true)] {
        let (_root, system) = machine(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/job/task"),
            ("proc/self/mountinfo", "31 1 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"),
            ("sys/fs/cgroup/job/memory.max", "2147483648"),
            ("sys/fs/cgroup/job/memory.high", "1048576000"),
            ("sys/fs/cgroup/job/memory.current", &Size::mib(used).0.to_string()),
            ("sys/fs/cgroup/job/task/memory.high", "max"),
        ]);
        assert_eq!(system.memory().0.cgroup, Some(Size::mib(1000)));
        let expected = throttled.then_some((Size::mib(used), Size::mib(1000)));
        assert_eq!(system.memory_cgroup().unwrap().throttled(), expected);
    }
}

#[test]
fn cpus_are_grouped_by_numa_node_and_core_within_the_mask() {
    let siblings = |cpu: u32| {
        (
            format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"),
            format!("{},{}", cpu % 4, cpu % 4 + 4),
        )
    };
    let siblings: Vec<_> = (0..8).map(siblings).collect();
    let mut files: Vec<(&str, &str)> =
        siblings.iter().map(|(path, text)| (path.as_str(), text.as_str())).collect();
    files.extend([
        ("sys/devices/system/node/online", "0-1,8"),
        ("sys/devices/system/node/node0/cpulist", "0,2,4,6"),
        ("sys/devices/system/node/node1/cpulist", ""),
        ("sys/devices/system/node/node8/cpulist", "1,3,5,7"),
    ]);
    let (_root, system) = machine(&files);
    let cpus: Vec<_> =
        system.cpus(&[1, 2, 4, 5, 6]).iter().map(|cpu| (cpu.numa, cpu.core, cpu.id)).collect();
    assert_eq!(cpus, [(0, 0, 4), (0, 2, 2), (0, 2, 6), (8, 1, 1), (8, 1, 5)]);
}

fn gpus(system: &System, variables: &[(&str, &str)]) -> (String, Vec<(String, Option<u32>)>) {
    let found = system
        .gpus(&|name| variables.iter().find(|known| known.0 == name).map(|known| known.1.into()));
    (found.variable, found.devices.into_iter().map(|gpu| (gpu.id, gpu.numa)).collect())
}

#[test]
fn nvidia_gpus_are_numbered_among_those_that_the_job_can_open() {
    let (_root, system) = machine(&[
        (
            "proc/driver/nvidia/gpus/0000:03:00.0/information",
            "GPU UUID: \t GPU-aa\nDevice Minor: \t 2",
        ),
        (
            "proc/driver/nvidia/gpus/0000:41:00.0/information",
            "GPU UUID: \t GPU-bb\nDevice Minor: \t 1",
        ),
        (
            "proc/driver/nvidia/gpus/0000:82:00.0/information",
            "GPU UUID: \t GPU-cc\nDevice Minor: \t 0",
        ),
        ("sys/bus/pci/devices/0000:41:00.0/numa_node", "-1"),
        ("sys/bus/pci/devices/0000:82:00.0/numa_node", "1"),
        ("dev/nvidia0", ""),
        ("dev/nvidia1", ""),
    ]);
    assert_eq!(gpus(&system, &[]).1, [("0".into(), None), ("1".into(), Some(1))]);
    assert_eq!(
        gpus(&system, &[("CUDA_VISIBLE_DEVICES", "GPU-cc")]).1,
        [("GPU-cc".into(), Some(1))]
    );
    assert_eq!(gpus(&system, &[("CUDA_VISIBLE_DEVICES", "NoDevFiles")]).1, []);
}

#[test]
fn amd_gpus_are_chosen_by_their_own_variable_though_slurm_sets_all() {
    let (_root, system) = machine(&[
        ("sys/bus/pci/drivers/amdgpu/0000:c1:00.0/uevent", ""),
        ("sys/bus/pci/drivers/amdgpu/bind", ""),
        ("sys/bus/pci/devices/0000:c1:00.0/drm/renderD128/dev", ""),
        ("sys/bus/pci/devices/0000:c1:00.0/numa_node", "3"),
        ("dev/dri/renderD128", ""),
    ]);
    let found = gpus(&system, &[("CUDA_VISIBLE_DEVICES", "0"), ("ROCR_VISIBLE_DEVICES", "0")]);
    assert_eq!(found, ("ROCR_VISIBLE_DEVICES".into(), vec![("0".into(), Some(3))]));
}
