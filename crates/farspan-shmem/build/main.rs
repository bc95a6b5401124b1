//! Makes the headers and the entry points from `api.table`, and compiles the one C file.

mod entry;
mod header;
mod table;

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let table = table::Table::parse(include_str!("../api.table"));
    fs::write(out.join("constants.rs"), entry::constants(&table))?;
    fs::write(out.join("entry.rs"), entry::entry_points(&table))?;

    let shmem = include_str!("../include/shmem.h.in")
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@CONSTANTS@", &header::constants(&table))
        .replace("@ROUTINES@", &header::routines(&table, ""))
        .replace("@GENERICS@", &header::generics(&table));
    let pshmem = include_str!("../include/pshmem.h.in")
        .replace("@ROUTINES@", &header::routines(&table, "p"));
    let shmemx = "/* Farspan has no extensions to OpenSHMEM. */\n#include \"shmem.h\"\n".to_owned();
    let include = out.join("include");
    fs::create_dir_all(include.join("mpp"))?;
    for (name, text) in [("shmem.h", shmem), ("pshmem.h", pshmem), ("shmemx.h", shmemx)] {
        fs::write(include.join(name), text)?;
        fs::write(include.join("mpp").join(name), format!("#include \"../{name}\"\n"))?;
    }

    cc::Build::new().file("src/long_double.c").compile("farspan_long_double");
    println!("cargo::rerun-if-changed=src/long_double.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarspan_shmem.so,-z,nodelete");
    Ok(())
}
