//! Reads `api.table`, whose first lines describe its format, and expands it into single routines.

use std::collections::HashMap;

#[derive(Clone, Copy, Default)]
pub struct Type {
    pub name: &'static str,
    pub c: &'static str,
    pub rust: &'static str,
    /// The C type as `_Generic` sees it.
    pub underlying: &'static str,
}

pub struct Constant {
    pub name: String,
    pub value: String,
    pub has_old_name: bool,
}

/// A C type and a name: a parameter, or a routine with its result.
#[derive(Clone)]
pub struct Declaration {
    /// As the table has it, where `T` is the routine's element type.
    pub kind: String,
    pub name: String,
}

#[derive(Clone)]
pub struct Routine {
    pub head: Declaration,
    pub parameters: Vec<Declaration>,
    pub is_variadic: bool,
    pub element: Type,
    /// Whether this is the form that takes a context, of a routine that has both.
    pub is_context_form: bool,
    /// The C11 macro that selects it.
    pub generic: Option<String>,
    pub body: String,
}

#[derive(Default)]
pub struct Table {
    pub constants: Vec<Constant>,
    pub routines: Vec<Routine>,
}

/// What the last `over` line said.
#[derive(Default)]
struct Scope {
    types: Vec<Type>,
    operations: Vec<&'static str>,
    context: bool,
    generic: bool,
}

type Sets = HashMap<&'static str, Vec<Type>>;

impl Declaration {
    fn parse(text: &str) -> Declaration {
        let (kind, name) = text.split_at(text.rfind([' ', '*']).expect("a type and a name") + 1);
        Declaration { kind: kind.trim().into(), name: name.into() }
    }
}

impl Scope {
    fn parse(words: &'static str, sets: &Sets) -> Scope {
        let mut scope = Scope { operations: vec![""], ..Scope::default() };
        for word in words.split_whitespace() {
            match (word, word.strip_prefix("op=")) {
                ("+ctx", _) => scope.context = true,
                ("+generic", _) => scope.generic = true,
                (_, Some(list)) => scope.operations = list.split(',').collect(),
                _ => scope.types.extend(&sets[word]),
            }
        }
        if scope.types.is_empty() {
            scope.types.push(Type::default());
        }
        scope
    }

    fn expand(&self, row: &str, routines: &mut Vec<Routine>) {
        for op in &self.operations {
            let row = row.replace("{op}", op).replace("{OP}", &op.to_uppercase());
            for &element in &self.types {
                let mut routine = self.routine(&row, element);
                routines.push(routine.clone());
                if self.context {
                    routine.head.name = routine.head.name.replace("shmem_", "shmem_ctx_");
                    routine.parameters.insert(0, Declaration::parse("shmem_ctx_t ctx"));
                    routines.push(Routine { is_context_form: true, ..routine });
                }
            }
        }
    }

    fn routine(&self, row: &str, element: Type) -> Routine {
        let (prototype, body) = row.split_once(") = ").expect("a prototype and a body");
        let (head, parameters) = prototype.split_once('(').expect("a parameter list");
        let parameters = parameters.replace("SET", "int PE_start, int logPE_stride, int PE_size");
        let mut head = Declaration::parse(head);
        let named = |typed: &str, size| head.name.replace("{T}", typed).replace("{N}", size);
        let is_typed = element.c != "void";
        let generic = (self.generic && is_typed).then(|| named("", ""));
        head.name = if is_typed {
            named(&format!("{}_", element.name), "")
        } else {
            named("", element.name)
        };
        Routine {
            head,
            parameters: parameters
                .split(", ")
                .filter(|&parameter| parameter != "void" && parameter != "...")
                .map(Declaration::parse)
                .collect(),
            is_variadic: parameters.ends_with("..."),
            element,
            is_context_form: false,
            generic,
            body: body.into(),
        }
    }
}

impl Table {
    pub fn parse(text: &str) -> Table {
        let text = text.replace("\n    ", " ").leak();
        let (mut table, mut sets, mut scope) = (Table::default(), Sets::new(), Scope::default());
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (keyword, rest) = line.split_once(' ').unwrap_or((line, ""));
            let definition = || rest.split_once(" = ").expect("a name and its definition");
            match keyword {
                "type" => {
                    let fields: Vec<_> = rest.split('|').map(str::trim).collect();
                    let (name, c, rust) = (fields[0], fields[1], fields[2]);
                    let underlying = fields.get(3).unwrap_or(&c);
                    sets.insert(name, vec![Type { name, c, rust, underlying }]);
                }
                "set" => {
                    let (name, members) = definition();
                    sets.insert(name.trim(), Scope::parse(members, &sets).types);
                }
                "const" => {
                    let (name, value) = definition();
                    table.constants.push(Constant {
                        name: name.trim_start_matches('_').into(),
                        value: value.into(),
                        has_old_name: name.starts_with('_'),
                    });
                }
                "over" => scope = Scope::parse(rest, &sets),
                _ => scope.expand(line, &mut table.routines),
            }
        }
        table
    }
}

impl Routine {
    /// Whether its body is C, and so goes in the header.
    pub fn is_inline(&self) -> bool {
        self.body.ends_with("; }")
    }

    pub fn has(&self, parameter: &str) -> bool {
        self.parameters.iter().any(|it| it.name == parameter)
    }
}
