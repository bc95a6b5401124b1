//! A real Slurm cluster with sshd, made of namespaces by `tools/cluster`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Run, eventually, privileged, repository};

/// The test cluster's ordinary account.
const USER: &str = "hpc";

/// Settings for a [`Cluster`].
#[derive(Debug, Clone)]
pub struct ClusterBuilder {
    nodes: u32,
    cloud: bool,
    settings: Vec<(String, String)>,
}

impl ClusterBuilder {
    /// Nodes start powered down, and Slurm boots them on demand.
    pub fn cloud(mut self) -> Self {
        self.cloud = true;
        self
    }

    /// Sets one of `tools/cluster`'s variables, such as `CLUSTER_MEM_MB`.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Boots the cluster, or gives `None` where tests that need root are being left out.
    pub fn up(self) -> Option<Cluster> {
        if !privileged() {
            return None;
        }
        let dir =
            tempfile::Builder::new().prefix("farspan-cluster-").tempdir_in("/tmp").unwrap().keep();
        let tool = repository().join("tools/cluster");
        // Takes the cluster down when its input closes, however the test ends.
        let mut janitor = Command::new("sh");
        janitor.args(["-c", r#"read -r _; "$0" down"#]).arg(&tool).env("CLUSTER_DIR", &dir);
        let janitor =
            janitor.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn().unwrap();
        let cluster = Cluster { dir, janitor };

        let mut up = Command::new(tool);
        up.args(["up", &self.nodes.to_string()]).args(self.cloud.then_some("--cloud"));
        up.env("CLUSTER_DIR", &cluster.dir).envs(self.settings).succeed();
        Some(cluster)
    }
}

/// A login node and `node1` to `nodeN`, each with 8 CPUs and 4 GiB unless set otherwise.
/// It goes down when dropped, or when the test process ends.
#[derive(Debug)]
pub struct Cluster {
    dir: PathBuf,
    janitor: Child,
}

impl Cluster {
    /// Describes a cluster of so many compute nodes.
    pub fn of(nodes: u32) -> ClusterBuilder {
        ClusterBuilder { nodes, cloud: false, settings: Vec::new() }
    }

    /// Its state: `slurm/` has the configuration and `log/` the daemons' logs.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The ordinary user's home, which every node shares and where commands start.
    pub fn home(&self) -> PathBuf {
        self.dir.join("home").join(USER)
    }

    /// Puts a program on the ordinary user's `PATH`, and gives its path there.
    pub fn install(&self, program: impl AsRef<Path>) -> PathBuf {
        let program = program.as_ref();
        let installed = self.dir.join("bin").join(program.file_name().unwrap());
        // Another thread's fork could inherit a file that this process had open for writing,
        // which would make running it fail.
        Command::new("install").arg(program).arg(&installed).succeed();
        installed
    }

    /// Writes an executable file in the ordinary user's home, and gives its path.
    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.home().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// `tools/cluster` with these arguments, such as `["power-off", "node2"]`.
    pub fn tool(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.dir.join("bin/cluster"));
        let path = format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", self.dir.display());
        command.env_clear().env("PATH", path).env("CLUSTER_DIR", &self.dir);
        command.current_dir(self.home()).args(args);
        command
    }

    /// A bash script, run as root on the login node, which sees every node's processes.
    pub fn root(&self, script: &str) -> Command {
        self.tool(&["exec", "bash", "-c", script])
    }

    /// A bash script, run as the ordinary user on the login node. Further arguments are `$1`...
    pub fn user(&self, script: &str) -> Command {
        let become_user = ["setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"];
        let mut command = self.tool(&["exec"]);
        command.args(become_user).args(["bash", "-c", script, "bash"]);
        command.env("HOME", self.home()).env("USER", USER);
        command
    }

    /// Waits until the ordinary user has no process, job or file in `/dev/shm` on any node.
    #[track_caller]
    pub fn assert_clean(&self) {
        let leftovers = format!(
            "ps -u {USER} -o pid=,stat=,args= | grep -v ' Z'; squeue -h; squeue -h -s
             for pid in $(pgrep -x munged); do ls -A /proc/$pid/root/dev/shm; done; true"
        );
        let start = std::time::Instant::now();
        eventually("the cluster to be clean", || {
            let left = self.root(&leftovers).finish().stdout;
            assert!(
                left.is_empty() || start.elapsed() < crate::PATIENCE / 2,
                "left behind:\n{left}"
            );
            left.is_empty().then_some(())
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes the janitor's input.
        let _ = self.janitor.wait();
    }
}
