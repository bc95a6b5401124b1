//! The requests of PMI-2: six characters of length, then `cmd=kvs-put;key=k;value=v;`.
//! A semicolon in a value is doubled.

use super::{Action, Service, Standing};

/// The width of the length that comes before each message.
pub(super) const PREFIX: usize = 6;

/// The size of the message that `unread` starts with, once its length has come.
pub(super) fn message_size(unread: &[u8]) -> Option<Result<usize, String>> {
    let prefix = String::from_utf8_lossy(unread.get(..PREFIX)?);
    let length = prefix.trim().parse::<usize>();
    Some(length.map(|length| PREFIX + length).map_err(|_| format!("{prefix:?} for a length")))
}

fn fields(text: &str) -> Vec<(String, String)> {
    let (mut fields, mut field, mut rest) = (Vec::new(), String::new(), text);
    while let Some((before, after)) = rest.split_once(';') {
        field += before;
        rest = after.trim_prefix(';');
        if rest.len() < after.len() {
            field.push(';');
        } else {
            fields.extend(field.split_once('=').map(|(name, value)| (name.into(), value.into())));
            field.clear();
        }
    }
    fields
}

fn response(rank: u32, command: &str, code: i32, fields: &[(&str, &str)]) -> Action {
    let mut text = format!("cmd={command}-response;");
    for (name, value) in fields {
        text += &format!("{name}={};", value.replace(';', ";;"));
    }
    text += &format!("rc={code};");
    Action::Reply(rank, format!("{:<PREFIX$}{text}", text.len()).into_bytes())
}

fn lookup(rank: u32, command: &str, value: Option<&String>) -> Action {
    match value {
        Some(value) => response(rank, command, 0, &[("found", "TRUE"), ("value", value)]),
        None => response(rank, command, 0, &[("found", "FALSE")]),
    }
}

pub(super) fn barrier_out(rank: u32) -> Action {
    response(rank, "kvs-fence", 0, &[])
}

/// PMI-2's abort has no field for a code, but MPICH writes it in the message: "Abort(7) on node 1",
/// or "application called MPI_Abort(MPI_COMM_WORLD, 7)".
fn abort_code(message: &str) -> Option<i32> {
    let arguments = message.split_once("Abort(")?.1.split_once(')')?.0;
    arguments.rsplit(',').next()?.trim().parse().ok()
}

impl Service {
    pub(super) fn answer_message(&mut self, rank: u32, text: &str, actions: &mut Vec<Action>) {
        let request = fields(text);
        let field = |name: &str| {
            request.iter().find(|(known, _)| known == name).map_or("", |(_, value)| value.as_str())
        };
        let (command, key) = (field("cmd"), field("key"));
        let ok = |fields: &[(&str, &str)]| response(rank, command, 0, fields);
        let action = match command {
            "fullinit" => ok(&[
                ("pmi-version", "2"),
                ("pmi-subversion", "0"),
                ("rank", &rank.to_string()),
                ("size", &self.world.size().to_string()),
                ("appnum", &self.world.program_of(rank).to_string()),
                ("debugged", "FALSE"),
                ("pmiverbose", "FALSE"),
            ]),
            "job-getid" => ok(&[("jobid", &self.world.name)]),
            "kvs-put" => {
                self.put(key, field("value"));
                ok(&[])
            }
            "kvs-fence" => return self.enter_barrier(rank, actions),
            "info-getjobattr" if key == "universeSize" => {
                lookup(rank, command, Some(&self.world.size().to_string()))
            }
            "kvs-get" | "info-getjobattr" => lookup(rank, command, self.store.get(key)),
            "info-putnodeattr" => {
                let value = field("value").to_string();
                for (waiter, client) in self.world.local.clone().zip(&mut self.clients) {
                    if client.awaited.take_if(|awaited| awaited == key).is_some() {
                        actions.push(lookup(waiter, "info-getnodeattr", Some(&value)));
                    }
                }
                self.node_store.insert(key.into(), value);
                ok(&[])
            }
            "info-getnodeattr" => match self.node_store.get(key) {
                None if field("wait").eq_ignore_ascii_case("true") => {
                    return self.client(rank).awaited = Some(key.into());
                }
                value => lookup(rank, command, value),
            },
            "finalize" => {
                // A script may go on to another program, which starts again with a line.
                let client = self.client(rank);
                (client.standing, client.speaks_pmi2) = (Standing::Finished, false);
                ok(&[])
            }
            "abort" => {
                Action::Abort(rank, abort_code(field("msg")).unwrap_or(1), field("msg").into())
            }
            "spawn" => Action::Violation(rank, super::NO_SPAWN.into()),
            "name-publish" | "name-unpublish" | "name-lookup" | "job-connect"
            | "job-disconnect" | "ring" => {
                response(rank, command, -1, &[("errmsg", "not offered")])
            }
            unknown => Action::Violation(rank, format!("the unknown command {unknown:?}")),
        };
        actions.push(action);
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::node;
    use super::*;

    fn joined() -> Service {
        let mut service = node(0..2);
        for rank in 0..2 {
            service.receive(rank, b"cmd=init pmi_version=2 pmi_subversion=0\n");
        }
        service
    }

    fn framed(text: &str) -> Vec<u8> {
        format!("{:6}{text}", text.len()).into_bytes()
    }

    #[test]
    fn any_value_comes_back_as_it_was_put_however_the_bytes_are_split() {
        let (mut rng, mut service) = (fastrand::Rng::with_seed(2), joined());
        for _ in 0..2000 {
            let value: String = (0..rng.usize(..8))
                .map(|_| rng.choice([';', '=', ' ', '\n', 'é']).unwrap())
                .collect();
            let put = framed(&format!("cmd=kvs-put;key=k;value={};", value.replace(';', ";;")));
            let (first, second) = put.split_at(rng.usize(..put.len()));
            assert_eq!(service.receive(0, first), []);
            assert_eq!(service.receive(0, second).len(), 1);
            let [Action::Reply(1, reply)] = &service.receive(1, &framed("cmd=kvs-get;key=k;"))[..]
            else {
                panic!("no reply")
            };
            assert_eq!(message_size(reply), Some(Ok(reply.len())));
            let reply = fields(str::from_utf8(&reply[PREFIX..]).unwrap());
            assert!(reply.contains(&("value".into(), value)), "{reply:?}");
        }
    }

    #[test]
    fn a_rank_that_waits_for_a_node_attribute_is_answered_when_it_is_put() {
        let mut service = joined();
        assert_eq!(service.receive(1, &framed("cmd=info-getnodeattr;key=k;wait=TRUE;")), []);
        let actions = service.receive(0, &framed("cmd=info-putnodeattr;key=k;value=v;"));
        assert_eq!(actions[0], lookup(1, "info-getnodeattr", Some(&"v".into())));
    }

    #[test]
    fn a_bad_or_huge_length_is_refused_at_once() {
        for bytes in ["hello, world", "999999cmd="] {
            let actions = joined().receive(0, bytes.as_bytes());
            assert!(matches!(actions[..], [Action::Violation(0, _)]), "{actions:?}");
        }
    }

    #[test]
    fn the_code_of_an_abort_is_found_in_its_message() {
        assert_eq!(
            abort_code("application called MPI_Abort(MPI_COMM_WORLD, 7) - process 1"),
            Some(7)
        );
        assert_eq!(abort_code("Abort(42) on node 1 (rank 1 in comm 0): Fatal error"), Some(42));
        assert_eq!(abort_code("out of cheese"), None);
    }
}
