//! The parts of the C headers that come from the table.

use std::collections::{BTreeMap, HashSet};

use crate::table::{Declaration, Routine, Table};

pub fn constants(table: &Table) -> String {
    let mut text = String::new();
    for constant in &table.constants {
        let name = &constant.name;
        text += &format!("#define {name} {}\n", constant.value);
        if constant.has_old_name {
            text += &format!("#define _{name} {name}\n");
        }
    }
    text
}

fn declare(routine: &Routine, Declaration { kind, name }: &Declaration, prefix: &str) -> String {
    let kind = kind.replace('T', routine.element.c);
    let kind = kind.replace("noreturn", "__attribute__((__noreturn__)) void");
    format!("{kind}{}{prefix}{name}", if kind.ends_with('*') { "" } else { " " })
}

/// The prototypes and inline functions, with `prefix` before each name.
pub fn routines(table: &Table, prefix: &str) -> String {
    let mut text = String::new();
    for routine in &table.routines {
        let mut parameters: Vec<_> =
            routine.parameters.iter().map(|it| declare(routine, it, "")).collect();
        parameters.extend(routine.is_variadic.then(|| "...".into()));
        parameters.extend(parameters.is_empty().then(|| "void".into()));
        let prototype =
            format!("{}({})", declare(routine, &routine.head, prefix), parameters.join(", "));
        text += &if routine.is_inline() {
            let context = if routine.is_context_form { "(ctx," } else { "(SHMEM_CTX_DEFAULT," };
            let body = routine.body.replace("shmem_", &format!("{prefix}shmem_"));
            format!("static __inline__ {prototype} {}\n", body.replace("(ctx,", context))
        } else {
            format!("{prototype};\n")
        };
    }
    text
}

/// The first parameter that points to the element type, and the argument that holds it.
fn selector(routine: &Routine) -> (&Declaration, &'static str) {
    let place = routine.parameters.iter().position(|it| it.kind.ends_with("T *"));
    let place = place.expect("a generic routine takes a pointer to its type");
    (&routine.parameters[place], ["FARSPAN_1ST", "FARSPAN_2ND"][place])
}

/// The opening of a `_Generic` that chooses among `routines`.
fn selection(routines: &[&Routine]) -> String {
    let mut seen = HashSet::new();
    let mut text = format!("_Generic({}(__VA_ARGS__, 0)", selector(routines[0]).1);
    for routine in routines.iter().filter(|it| seen.insert(it.element.underlying)) {
        let (kind, name) = (routine.element.c, &routine.head.name);
        text += &format!(", \\\n        {kind} *: {name}");
        if selector(routine).0.kind.starts_with("const") {
            text += &format!(", const {kind} *: {name}");
        }
    }
    text
}

/// The C11 macros.
pub fn generics(table: &Table) -> String {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for routine in &table.routines {
        if let Some(name) = &routine.generic {
            families.entry(name).or_default().push(routine);
        }
    }
    let mut text = String::new();
    for (name, family) in families {
        let (with_context, plain): (Vec<_>, Vec<_>) =
            family.into_iter().partition(|it| it.is_context_form);
        text += &format!("#define {name}(...) \\\n    {}", selection(&plain));
        if !with_context.is_empty() {
            // A branch must compile even when it is not chosen, hence the default.
            text += &format!(", \\\n    shmem_ctx_t: {}, default: 0)", selection(&with_context));
        }
        text += ")(__VA_ARGS__)\n";
    }
    text
}
