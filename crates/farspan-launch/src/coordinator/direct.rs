//! Direct steps, for which the site's starter starts one guest agent per rank.

use farspan_plan::{counted, time};

use super::{AgentId, Coordinator};
use crate::{Cause, Error, Outcome, StepId};

impl Coordinator {
    /// A guest agent has reported from `host`, as the starter's `rank`. Gives whether it is wanted.
    pub fn guest_arrived(
        &mut self,
        id: StepId,
        rank: Option<u32>,
        host: &str,
        agent: AgentId,
    ) -> bool {
        let Some(running) = self.running(id).filter(|running| !running.is_ending()) else {
            return false;
        };
        let vacancy =
            |&rank: &usize| running.parts.get(rank).is_some_and(|part| part.agent.is_none());
        let problem = match rank.map(|rank| rank as usize).filter(vacancy) {
            None => format!(
                "the starter gave a process on {host} no rank, or one that is taken or out of range"
            ),
            Some(rank) => match &running.plan.nodes[running.parts[rank].node].share.name {
                planned if planned != host => {
                    format!("the starter put rank {rank} on {host}, and it belongs on {planned}")
                }
                _ => {
                    running.assign(rank, agent);
                    if running.is_staffed() {
                        self.launch_parts(id, None);
                    }
                    return true;
                }
            },
        };
        self.fail(id, Error::failure(format!("{problem}, so the program was not started")).into());
        false
    }

    pub(super) fn guests_overdue(&mut self, id: StepId) {
        let waited = time::show(self.setup.start_timeout);
        let Some(running) = self.running(id).filter(|running| !running.is_staffed()) else {
            return;
        };
        let missing =
            counted(running.parts.iter().filter(|part| part.agent.is_none()).count(), "rank");
        self.fail(
            id,
            Error::failure(format!("after {waited} the starter had yet to start {missing}")).into(),
        );
    }

    /// Starters kill every task when one aborts, so the loss stands only if nothing explains it.
    pub(super) fn guest_lost(&mut self, agent: AgentId, why: &str) {
        for id in self.steps_on(agent) {
            let Some(running) = self.running(id) else { continue };
            let host = running.host_of(agent);
            self.fail(id, Outcome::node_lost(&host, why));
            self.part_done(id, agent);
        }
    }

    /// The starter of a direct step has ended, with `complaint` if it did so by itself and failed.
    pub fn starter_ended(&mut self, id: StepId, complaint: Option<Error>) {
        let Some(running) = self.running(id) else { return };
        running.starter_running = false;
        let staffed = running.is_staffed();
        match complaint {
            Some(Error { status, message }) if staffed => {
                let lost = running.verdict.take_if(|verdict| verdict.cause == Cause::NodeLost);
                if lost.is_some() || !running.is_ending() {
                    self.fail(id, Outcome::new(Cause::Exited, status, message));
                }
            }
            Some(error) => self.fail(id, Error::failure(error.message).into()),
            None if !staffed => self.fail(
                id,
                Error::failure("the starter ended before it had started every rank").into(),
            ),
            None => {}
        }
        self.settle(id);
    }
}
