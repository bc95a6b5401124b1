//! The Rust that comes from the table.

use crate::table::{Routine, Table};

pub fn constants(table: &Table) -> String {
    let define = |name, value| format!("/// As in `shmem.h`.\npub const {name}: i32 = {value};\n");
    table.constants.iter().map(|constant| define(&constant.name, &constant.value)).collect()
}

fn rust_type(routine: &Routine, kind: &str) -> String {
    if let Some(target) = kind.strip_suffix(" *") {
        let (access, target) =
            target.strip_prefix("const ").map_or(("mut", target), |it| ("const", it));
        let target = if target == "void" { "u8".into() } else { rust_type(routine, target) };
        return format!("*{access} {target}");
    }
    let rust = match kind {
        "T" => routine.element.rust,
        "void" => "()",
        "noreturn" => "!",
        "char" => "c_char",
        "int" => "c_int",
        "long" => "i64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "shmem_ctx_t" => "Context",
        "shmem_team_t" => "Handle",
        "shmem_team_config_t" => "Config",
        _ => panic!("{} uses the unknown type {kind}", routine.head.name),
    };
    rust.into()
}

/// Each routine under its own name, and under its name in the profiling interface.
pub fn entry_points(table: &Table) -> String {
    let mut text = String::new();
    for routine in table.routines.iter().filter(|routine| !routine.is_inline()) {
        let name = &routine.head.name;
        let (mut names, mut parameters) = (String::new(), String::new());
        for parameter in &routine.parameters {
            names += &format!("{}, ", parameter.name);
            parameters += &format!("{}: {}, ", parameter.name, rust_type(routine, &parameter.kind));
        }
        let result = match routine.head.kind.as_str() {
            "void" => String::new(),
            kind => format!(" -> {}", rust_type(routine, kind)),
        };
        let mut body = format!("let call = Call(&{name:?}); ");
        if !routine.has("ctx") && routine.body.contains("ctx") {
            body += "let ctx = Context::DEFAULT; ";
        }
        if routine.has("pSync") {
            body += "let set = active_set(call, PE_start, logPE_stride, PE_size, pSync); ";
        }
        body += &routine.body;
        for (prefix, body) in [("p", body), ("", format!("p{name}({names})"))] {
            let rest = if routine.is_variadic { "_: ..." } else { "" };
            text += &format!(
                "#[unsafe(no_mangle)] unsafe extern \"C\" fn {prefix}{name}({parameters}{rest}){result} {{ {body} }}\n"
            );
        }
    }
    text
}
