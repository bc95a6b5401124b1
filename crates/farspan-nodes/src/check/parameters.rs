//! Findings about weights, the controller's parameters and what ParallelCluster accepts.

use super::Severity::{Serious, Warning};
use super::{Checker, against_price};
use crate::config::meaning::REGISTER_PERCENT;
use crate::plan;

impl Checker<'_> {
    pub(super) fn weights(&mut self) {
        for (group, cheaper) in against_price(self.cluster) {
            let problem = format!(
                "they cost {} an hour and have weight {}, so Slurm may start one where {} (cost {}, weight {}) would do",
                group.price.unwrap_or(0.0),
                group.weight,
                cheaper.names,
                cheaper.price.unwrap_or(0.0),
                cheaper.weight
            );
            let fix = format!(
                "raise {} above {}",
                self.either("Weight", "DynamicNodePriority"),
                cheaper.weight
            );
            self.add(Warning, "weight-against-price", &group.weight_at, &group.names, problem, fix);
        }
    }

    pub(super) fn controller_parameters(&mut self) {
        let settings: Vec<_> = self.cluster.conf.all("SlurmctldParameters").collect();
        let Some((last, earlier)) = settings.split_last() else { return };
        let name = plan::parameter_name;
        let merged = format!(
            "SlurmctldParameters={}",
            plan::merged_parameters(&self.cluster.conf, self.cluster.register_percent)
        );
        for pair in earlier {
            let dropped: Vec<_> = pair
                .items()
                .filter(|item| last.items().all(|kept| name(kept) != name(item)))
                .collect();
            if !dropped.is_empty() {
                let origin =
                    self.either(format!("the one at {}", pair.at), "ParallelCluster's own".into());
                let problem =
                    format!("this line replaces {origin}, which drops {}", dropped.join(", "));
                self.add(
                    Serious,
                    "parameters-dropped",
                    &last.at,
                    "SlurmctldParameters",
                    problem,
                    format!("write {merged}"),
                );
            }
        }
        let is_percent = |item: &str| name(item) == REGISTER_PERCENT;
        if last.items().any(is_percent) && !last.items().last().is_some_and(is_percent) {
            let problem = format!(
                "Slurm 25.05.0 and 25.05.1 misread {REGISTER_PERCENT} unless it comes last"
            );
            self.add(
                Warning,
                "parameter-order",
                &last.at,
                "SlurmctldParameters",
                problem,
                format!("write {merged}"),
            );
        }
    }

    pub(super) fn parallelcluster(&mut self) {
        let Some(layout) = &self.cluster.pcluster else { return };
        for pair in &layout.denied {
            let fix = match &*pair.key.to_lowercase() {
                "slurmctldparameters" => {
                    "remove it; ParallelCluster already sets node_reg_mem_percent=75"
                }
                "weight" => "use StaticNodePriority and DynamicNodePriority",
                "suspendtime" => "use ScaledownIdletime under SlurmSettings",
                "oversubscribe" => "use JobExclusiveAllocation on the queue",
                _ => "remove it",
            };
            let problem = format!(
                "ParallelCluster refuses a configuration with {} in these CustomSlurmSettings",
                pair.key
            );
            self.add(Serious, "denied-key", &pair.at, &pair.key, problem, fix.into());
        }
        for group in self.cluster.groups.iter().filter(|group| layout.origin(group).is_some()) {
            if let Some(nominal) =
                group.nominal_mib.filter(|&nominal| nominal < group.configured_mib)
            {
                let problem = format!(
                    "ParallelCluster refuses a SchedulableMemory above the nominal {nominal} MiB"
                );
                self.add(
                    Serious,
                    "above-nominal",
                    &group.memory_at,
                    &group.names,
                    problem,
                    format!("set SchedulableMemory: {nominal}"),
                );
            }
        }
        for queue in &layout.queues {
            if let Some((url, _)) =
                queue.guard.as_ref().filter(|(url, _)| url.value.contains(plan::BUCKET_PLACEHOLDER))
            {
                let problem = "the start-up script's URL is still a placeholder".into();
                let fix =
                    "upload the script where the queue's nodes may read it, and put that URL here"
                        .into();
                self.add(
                    Serious,
                    "script-placeholder",
                    &url.at,
                    &format!("queue {}", queue.name),
                    problem,
                    fix,
                );
            }
        }
        if let Some(at) = &layout.unread_include {
            let problem = "this file was not read, and a SlurmctldParameters in it would drop ParallelCluster's own".into();
            let fix = "pass a local copy with --include-file".into();
            self.add(
                Warning,
                "include-not-read",
                at,
                "CustomSlurmSettingsIncludeFile",
                problem,
                fix,
            );
        }
    }
}
