//! The requests of PMI-1.

use super::{Action, Service, Standing};
use crate::wire::{Line, MAX_KEY, MAX_VALUE};

fn reply(rank: u32, line: Line) -> Action {
    Action::Reply(rank, line.to_string().into_bytes())
}

pub(super) fn barrier_out(rank: u32) -> Action {
    reply(rank, Line::new("barrier_out").with("rc", 0))
}

impl Service {
    pub(super) fn answer_line(&mut self, rank: u32, text: &str, actions: &mut Vec<Action>) {
        let request = match Line::parse(text) {
            Ok(request) => request,
            Err(_) if text.starts_with("mcmd=spawn") => {
                return actions.push(Action::Violation(rank, super::NO_SPAWN.into()));
            }
            Err(error) => return actions.push(Action::Violation(rank, error.to_string())),
        };
        let field = |name| request.get(name).unwrap_or_default();
        let ok = |command| Line::new(command).with("rc", 0);
        let refused = |command, why| Line::new(command).with("rc", -1).with("msg", why);
        let line = match request.command() {
            "init" if field("pmi_version") == "1" => {
                self.join(rank, actions);
                ok("response_to_init").with("pmi_version", 1).with("pmi_subversion", 1)
            }
            "init" if field("pmi_version") == "2" => {
                self.join(rank, actions);
                self.client(rank).speaks_pmi2 = true;
                ok("response_to_init").with("pmi_version", 2).with("pmi_subversion", 0)
            }
            "init" => return actions.push(Action::Violation(rank, format!("{:?}", text.trim()))),
            "get_maxes" => ok("maxes")
                .with("kvsname_max", 256)
                .with("keylen_max", MAX_KEY)
                .with("vallen_max", MAX_VALUE),
            "get_appnum" => ok("appnum").with("appnum", self.world.program_of(rank)),
            "get_universe_size" => ok("universe_size").with("size", self.world.size()),
            "get_my_kvsname" => ok("my_kvsname").with("kvsname", &self.world.name),
            "put" if field("key").starts_with(crate::traffic::KEY) => {
                let digits = field("value").get(1..).unwrap_or_default();
                self.client(rank).traffic.extend(hex::decode(digits).unwrap_or_default());
                ok("put_result")
            }
            "put" => {
                self.put(field("key"), field("value"));
                ok("put_result")
            }
            "get" => match self.store.get(field("key")) {
                Some(value) => ok("get_result").with("value", value),
                None => refused("get_result", "key_not_found"),
            },
            "barrier_in" => return self.enter_barrier(rank, actions),
            "finalize" => {
                self.client(rank).standing = Standing::Finished;
                ok("finalize_ack")
            }
            "abort" => {
                let message =
                    request.get("message").or(request.get("error_msg")).unwrap_or_default();
                return actions.push(Action::Abort(
                    rank,
                    field("exitcode").parse().unwrap_or(1),
                    message.into(),
                ));
            }
            "publish_name" => refused("publish_result", "not_offered"),
            "unpublish_name" => refused("unpublish_result", "not_offered"),
            "lookup_name" => refused("lookup_result", "not_offered"),
            unknown => {
                return actions
                    .push(Action::Violation(rank, format!("the unknown command {unknown:?}")));
            }
        };
        actions.push(reply(rank, line));
    }
}
