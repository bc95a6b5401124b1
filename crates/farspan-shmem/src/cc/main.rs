//! `farspan-cc`: the C or C++ compiler, with the flags that an OpenSHMEM program needs.

mod layout;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use layout::{Layout, STATIC_LIBRARY, SYSTEM_LIBRARIES};

const USAGE: &str = "\
Compiles and links an OpenSHMEM program in C or C++.

Usage: farspan-cc [--show] [--static-farspan] COMPILER_ARGUMENTS...
       farspan-cc --install PREFIX

  --show             print the compiler's command instead of running it
  --static-farspan   put the library into the program, so that no node needs a copy
  --install PREFIX   copy this command, the libraries, the headers and farspan-shmem.pc there

FARSPAN_CC and FARSPAN_CXX name the compilers; the defaults are cc and c++.
";

const CXX_SOURCES: [&str; 8] = ["cpp", "cc", "cxx", "C", "c++", "cp", "CPP", "ii"];
/// After any of these the compiler does not link.
const STOPS: [&str; 6] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];

fn has_extension(argument: &OsStr, extensions: &[&str]) -> bool {
    !argument.as_bytes().starts_with(b"-")
        && Path::new(argument)
            .extension()
            .is_some_and(|found| extensions.iter().any(|it| found == *it))
}

/// Whether the job is one for the C++ compiler: by its sources, or if it has none by its objects.
fn is_cxx(arguments: &[OsString]) -> bool {
    let any = |extensions| arguments.iter().any(|it| has_extension(it, extensions));
    let has_mangled_name = |object: Vec<u8>| {
        [b"\0_ZS", b"\0_ZN", b"\0_ZT", b"\0_Zn", b"\0_Zd"]
            .iter()
            .any(|start| object.windows(4).any(|it| it == *start))
    };
    let mut objects = arguments.iter().filter(|it| has_extension(it, &["o", "a"]));
    any(&CXX_SOURCES[..])
        || arguments.iter().any(|it| it == "-xc++")
        || arguments.windows(2).any(|pair| pair == ["-x", "c++"])
        || (!any(&["c"]) && objects.any(|path| fs::read(path).is_ok_and(has_mangled_name)))
}

fn command_line(mut arguments: Vec<OsString>, show: bool) -> io::Result<Vec<OsString>> {
    let layout = Layout::find()?;
    let has = |flag: &str| arguments.iter().any(|it| it == flag);
    // With no input, as in `--version`, a library would be taken for one.
    let has_input = has("-") || arguments.iter().any(|it| !it.as_bytes().starts_with(b"-"));
    let links = (has_input || show) && !STOPS.into_iter().any(has);
    let is_static = has("--static-farspan") || has("-static");
    arguments.retain(|it| it != "--static-farspan" && it != "--show");

    let (variable, default) =
        if is_cxx(&arguments) { ("FARSPAN_CXX", "c++") } else { ("FARSPAN_CC", "cc") };
    let compiler =
        env::var(variable).ok().filter(|it| !it.trim().is_empty()).unwrap_or(default.into());
    let compiler = shlex::split(&compiler)
        .ok_or_else(|| io::Error::other(format!("{variable} has an unclosed quote: {compiler}")))?;
    let joined = |flag: &str, path: &Path| [flag.as_ref(), path.as_os_str()].join(OsStr::new(""));
    let mut line: Vec<_> = compiler.into_iter().map(OsString::from).collect();
    line.push(joined("-I", &layout.include));
    line.extend(arguments);
    if links {
        line.push(joined("-L", &layout.lib));
        if is_static {
            line.push(format!("-l:{STATIC_LIBRARY}").into());
            line.extend(SYSTEM_LIBRARIES.map(OsString::from));
        } else {
            line.extend(["-lfarspan_shmem", "-Xlinker", "-rpath", "-Xlinker"].map(OsString::from));
            line.push(layout.lib.into());
        }
    }
    Ok(line)
}

fn compile(arguments: Vec<OsString>) -> io::Result<ExitCode> {
    let show = arguments.iter().any(|it| it == "--show");
    let line = command_line(arguments, show)?;
    if show {
        let text = shlex::bytes::try_join(line.iter().map(|word| word.as_bytes()));
        io::stdout().write_all(&[&text.map_err(io::Error::other)?[..], b"\n"].concat())?;
        return Ok(ExitCode::SUCCESS);
    }
    let error = Command::new(&line[0]).args(&line[1..]).exec();
    eprintln!(
        "farspan-cc: cannot run {}: {error}; FARSPAN_CC and FARSPAN_CXX name the compilers",
        line[0].display()
    );
    Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [flag] if flag == "--help" || flag == "-h" => io::stdout().write_all(USAGE.as_bytes()),
        [flag, prefix] if flag == "--install" && !prefix.is_empty() => {
            Layout::find().and_then(|layout| layout.install(prefix.as_ref()))
        }
        all if all.is_empty() || all.iter().any(|it| it.as_bytes().starts_with(b"--install")) => {
            eprint!("{USAGE}");
            return ExitCode::from(2);
        }
        _ => match compile(arguments) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
    };
    outcome.map_or_else(
        |error| {
            eprintln!("farspan-cc: {error}");
            ExitCode::from(125)
        },
        |()| ExitCode::SUCCESS,
    )
}
