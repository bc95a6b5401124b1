//! The requests of PMI-1.

use super::{Action, Service, Standing};
use crate::pieces::{GET_MANY, Place};
use crate::wire::{Line, MAX_KEY, MAX_VALUE};

/// A reply of many pieces stops at this length, since all of it must fit the rank's socket.
const MANY: usize = 32 << 10;

fn reply(rank: u32, line: Line) -> Action {
    Action::Reply(rank, line.to_string().into_bytes())
}

pub(super) fn barrier_out(rank: u32) -> Action {
    reply(rank, Line::new("barrier_out").with("rc", 0))
}

impl Service {
    /// The pieces from a place on, joined, up to the first that nobody has put.
    fn pieces(&self, request: &Line) -> Option<String> {
        let number = |name| request.get(name)?.parse().ok();
        let round = request.get("round")?.parse().ok()?;
        let mut place = Place { rank: number("rank")?, piece: number("piece")? };
        let mut joined = String::new();
        while joined.len() < MANY
            && let Some(piece) = self.store.get(&place.key(round))
        {
            joined += piece;
            place = place.after(piece);
        }
        Some(joined).filter(|joined| !joined.is_empty())
    }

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
            GET_MANY => match self.pieces(&request) {
                Some(joined) => ok("get_result").with("value", joined),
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::super::World;
    use super::*;
    use crate::client::Client;

    const RANKS: u32 = 5000;

    /// What a rank gathers from a world with this name, and how many requests that takes.
    fn gather(name: &str, values: &[Vec<u8>]) -> (Vec<Vec<u8>>, usize) {
        let (ranks_per_node, ranks_per_program) = (vec![1, RANKS - 1], vec![RANKS]);
        let world = World { name: name.into(), ranks_per_node, local: 0..1, ranks_per_program };
        let mut others = String::new();
        for (rank, value) in values.iter().enumerate().skip(1) {
            let pieces = value.chunks(100).map(|piece| format!("+{}", hex::encode(piece)));
            for (piece, text) in pieces.chain([".".into()]).enumerate() {
                others += &format!("{}\0{text}\0", Place { rank, piece }.key(1));
            }
        }
        let (mut service, (mut ours, theirs)) = (Service::new(world), UnixStream::pair().unwrap());
        let own = values[0].clone();
        let rank =
            std::thread::spawn(move || Client::over(theirs, 0, RANKS as usize)?.all_gather(&own));
        let (mut bytes, mut requests) = ([0; 4096], 0);
        while let count @ 1.. = ours.read(&mut bytes).unwrap() {
            let mut actions = service.receive(0, &bytes[..count]);
            while let Some(action) = actions.pop() {
                match action {
                    Action::Reply(_, reply) => requests += ours.write_all(&reply).iter().count(),
                    Action::Fence(_) => actions.extend(service.release(others.as_bytes())),
                    other => assert_eq!(other, Action::Joined),
                }
            }
        }
        (rank.join().unwrap().unwrap(), requests)
    }

    #[test]
    fn farspans_server_gives_a_rank_everyones_values_in_few_replies() {
        let mut rng = fastrand::Rng::with_seed(4);
        let mut value = |length| std::iter::repeat_with(|| rng.u8(..)).take(length).collect();
        let length = |rank| if rank % 2500 == 0 { 40_000 } else { rank as usize % 30 };
        let values: Vec<Vec<u8>> = (0..RANKS).map(|rank| value(length(rank))).collect();
        let ((ours, few), (others, many)) =
            (gather(crate::OWN_NAMES, &values), gather("farspan-w", &values));
        assert!(ours == values && others == values);
        assert!(few < 120 && many > RANKS as usize, "{few} and {many}");
    }
}
