//! Where the headers and the libraries are: in cargo's build directory, or under a prefix.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const SHARED_LIBRARY: &str = "libfarspan_shmem.so";
pub const STATIC_LIBRARY: &str = "libfarspan_shmem.a";
/// What the static library needs.
pub const SYSTEM_LIBRARIES: [&str; 5] = ["-lpthread", "-ldl", "-lrt", "-lutil", "-lm"];
/// A directory of their own keeps the headers from replacing another OpenSHMEM's.
const INCLUDE: &str = "include/farspan";

pub struct Layout {
    wrapper: PathBuf,
    pub include: PathBuf,
    pub lib: PathBuf,
}

/// Makes a file under another name first, so that running programs keep the old one and a failure loses
/// nothing.
fn place(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_extension("new");
    let placed = fs::create_dir_all(path.parent().expect("it is under the prefix"))
        .and_then(|()| make(&draft))
        .and_then(|()| fs::rename(&draft, path));
    placed.map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return place(to, |draft| fs::copy(from, draft).map(drop));
    }
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}

/// A profiler replaces some routines and not others, which a static library allows only if its symbols are
/// weak. Rust cannot make them so.
fn copy_weakened(from: &Path, to: &Path) -> io::Result<()> {
    let names = ["shmem*", "shmalloc", "shfree", "shrealloc", "start_pes", "_my_pe", "_num_pes"];
    let mut objcopy = Command::new("objcopy");
    objcopy.args([
        "--strip-debug",
        "--remove-section=.llvmbc",
        "--remove-section=.llvmcmd",
        "--wildcard",
    ]);
    objcopy.args(names.map(|name| format!("--weaken-symbol={name}"))).args([from, to]);
    let status = objcopy.status().map_err(|error| io::Error::other(format!("objcopy: {error}")))?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("objcopy ended with {status}")))
}

fn pkg_config() -> String {
    format!(
        "prefix=${{pcfiledir}}/../..\n\
         libdir=${{prefix}}/lib\n\n\
         Name: farspan-shmem\n\
         Description: {}\n\
         Version: {}\n\
         Cflags: -I${{prefix}}/{INCLUDE}\n\
         Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -lfarspan_shmem\n\
         Libs.private: {}\n",
        env!("CARGO_PKG_DESCRIPTION"),
        env!("CARGO_PKG_VERSION"),
        SYSTEM_LIBRARIES.join(" ")
    )
}

impl Layout {
    fn under(prefix: &Path) -> Layout {
        Layout {
            wrapper: prefix.join("bin/farspan-cc"),
            include: prefix.join(INCLUDE),
            lib: prefix.join("lib"),
        }
    }

    /// The one that this command belongs to.
    pub fn find() -> io::Result<Layout> {
        let wrapper = env::current_exe()?;
        let bin = wrapper.parent().expect("a program is in a directory");
        let include = Path::new(env!("OUT_DIR")).join("include");
        let built = Layout { wrapper: wrapper.clone(), include, lib: bin.into() };
        let installed =
            Layout { wrapper: wrapper.clone(), ..Layout::under(bin.parent().unwrap_or(bin)) };
        let lib = installed.lib.clone();
        let is_whole = |it: &Layout| {
            it.lib.join(SHARED_LIBRARY).exists() && it.include.join("shmem.h").exists()
        };
        [built, installed].into_iter().find(is_whole).ok_or_else(|| {
            io::Error::other(format!(
                "{SHARED_LIBRARY} and its headers are in neither {} nor {}; in Farspan's sources, run \
                 `cargo build --release`, then `target/release/farspan-cc --install PREFIX`",
                bin.display(),
                lib.display()
            ))
        })
    }

    pub fn install(&self, prefix: &Path) -> io::Result<()> {
        let to = Layout::under(&std::path::absolute(prefix)?);
        place(&to.lib.join(STATIC_LIBRARY), |draft| {
            copy_weakened(&self.lib.join(STATIC_LIBRARY), draft)
        })?;
        copy(&self.lib.join(SHARED_LIBRARY), &to.lib.join(SHARED_LIBRARY))?;
        copy(&self.include, &to.include)?;
        place(&to.lib.join("pkgconfig/farspan-shmem.pc"), |draft| fs::write(draft, pkg_config()))?;
        copy(&self.wrapper, &to.wrapper)?;
        eprintln!("farspan-cc: installed {} and what it needs", to.wrapper.display());
        Ok(())
    }
}
