//! What schedulers and starters print, and what they leave in variables and files.

use std::path::{Path, PathBuf};

use farspan_plan::{Allocation, Grant, Request};
use farspan_site::{Command, Reply, Result, Surroundings, scheduler, starter};

/// A site that runs nothing: every command gives one reply, and every file is that too.
struct Parrot<'a> {
    reply: Reply,
    variables: Vec<(&'a str, &'a str)>,
}

impl Surroundings for Parrot<'_> {
    fn var(&self, name: &str) -> Option<String> {
        let found = self.variables.iter().find(|(known, _)| *known == name);
        found.map(|(_, value)| value.to_string()).filter(|value| !value.is_empty())
    }

    fn variable_names(&self) -> Vec<String> {
        self.variables.iter().map(|(name, _)| name.to_string()).collect()
    }

    fn read(&self, _: &Path) -> Result<String> {
        Ok(self.reply.stdout.clone())
    }

    fn find(&self, _: &str) -> Option<PathBuf> {
        None
    }

    fn ask(&self, _: &Command) -> Result<Reply> {
        Ok(self.reply.clone())
    }
}

pub fn replies(bytes: &[u8]) {
    let [stdout, stderr, variables] = crate::parts(bytes).map(String::from_utf8_lossy);
    let status = i32::from(!stderr.is_empty());
    let reply = Reply { status, stdout: stdout.to_string(), stderr: stderr.into() };
    let variables = variables.lines().filter_map(|line| line.split_once('=')).collect();
    let site = Parrot { reply, variables };
    let id: String = stdout.matches(char::is_numeric).take(1).collect();
    for scheduler in scheduler::ALL {
        let node = Grant { name: "a".into(), cpus: Some(2), ..Grant::default() };
        let plain = Allocation { job: Some(id.clone()), nodes: vec![node], ..Default::default() };
        for mut allocation in scheduler.allocation(&site).into_iter().chain([plain]) {
            let count = allocation.nodes.len();
            scheduler.refine(&site, &mut allocation);
            assert!(count > 0 && allocation.nodes.len() == count);
        }
        let _ = (scheduler.state(&site, &id), scheduler.move_dependents(&site, &id, "2.a"));
        let _ = (scheduler.submitted_id(&site.reply), scheduler.pending_id(&stdout));
        let _ = (scheduler.version(&site), scheduler.explain_refusal(&site, &Request::default()));
    }
    let identity = [("JSM_NAMESPACE_RANK", "0"), ("PMIX_NAMESPACE", "1")];
    let identity = identity.map(|(name, value)| (name.into(), value.into())).to_vec();
    for name in ["srun", "jsrun", "mpiexec"] {
        let Ok(starter) = starter::named(&site, name) else { continue };
        starter.failed_host(&stdout);
        starter.clean_up(&site, std::slice::from_ref(&identity));
    }
}
