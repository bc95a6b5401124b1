//! Answers the flags of srun, sbatch and mpirun, which people type from habit, with Farspan's own.

use std::ffi::OsString;

use clap::builder::StyledStr;
use clap::error::{ContextKind, ContextValue, ErrorKind};

const COUNTERPARTS: &[(&[&str], &str)] = &[
    (&["--np"], "the number of ranks is -n"),
    (&["--ppn", "--npernode"], "use --ranks-per-node"),
    (&["--gres", "--gpus", "-G", "--gpus-per-node"], "use --gpus-per-rank"),
    (&["--nodelist", "-w"], "use --scheduler-arg=--nodelist=LIST, or without a scheduler --hosts"),
    (&["--host", "-H"], "use --hosts"),
    (&["--machinefile"], "use --hostfile"),
    (&["-o", "-e", "--error"], "use --output, which takes both streams"),
    (&["--export", "-x"], "all variables are passed on; --env NAME=VALUE adds one"),
    (&["--wrap"], "give the command itself, or sh -c 'LINE'"),
    (&["--dependency", "-d"], "`farspan submit` has --after-ok and --after-any"),
    (
        &["--cpu-bind", "--bind-to", "--map-by"],
        "ranks are spread and bound already; see -c and --bind",
    ),
    (&["--queue", "-q"], "a queue is -p, and a quality of service --qos"),
];

/// `error`, with a tip in place of the parser's where there is a better one.
pub fn explain(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    let found = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (flag, word) = (found(ContextKind::InvalidArg), found(ContextKind::InvalidSubcommand));
    let launches = ["run", "submit", "pool", "hello"].map(OsString::from);
    let launches = arguments.first().is_some_and(|command| launches.contains(command));
    let counterpart = COUNTERPARTS.iter().find(|(flags, _)| flags.contains(&flag.as_str()));
    let tip = match (error.kind(), counterpart) {
        (ErrorKind::InvalidSubcommand, _) if word.contains('/') => {
            format!("to start a program, use `farspan run {word}`")
        }
        _ if !launches => return error,
        (ErrorKind::UnknownArgument, Some((_, tip))) => {
            error.remove(ContextKind::SuggestedArg);
            tip.to_string()
        }
        (ErrorKind::UnknownArgument, None) => {
            format!(
                "a flag of the site's own goes in --scheduler-arg={flag} or --starter-arg={flag}"
            )
        }
        // This reads as -n with the value "p".
        (ErrorKind::ValueValidation, _) if found(ContextKind::InvalidValue) == "p" => {
            COUNTERPARTS[0].1.into()
        }
        _ => return error,
    };
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![StyledStr::from(tip)]));
    error
}
