//! Chooses who connects a step's ranks, by the MPI library that its programs are linked to.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use elf::ElfStream;
use elf::abi::{DT_NEEDED, SHT_DYNAMIC};
use elf::endian::AnyEndian;

use crate::{StepSpec, os};

/// What Cray MPICH's library is called after `libmpi_` or, before release 8, `libmpich_`.
const CRAY_COMPILERS: [&str; 7] = ["cray", "gnu", "intel", "nvidia", "amd", "aocc", "gtl"];
/// How many of a wrapper's arguments are looked at for the program that it runs.
const ARGUMENTS: usize = 8;

/// Who connects the ranks of an MPI program.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mpi {
    /// Farspan, unless the program's library works only under its own starter.
    #[default]
    Auto,
    /// Farspan, by PMI-1, PMI-2 or PMIx.
    Builtin,
    /// The site's starter.
    Direct,
}

impl FromStr for Mpi {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            // Those who come from srun name a protocol, and all of them are served.
            "builtin" | "pmi" | "pmi1" | "pmi2" | "pmix" => Ok(Self::Builtin),
            "direct" | "cray_shasta" => Ok(Self::Direct),
            _ => Err("use auto, builtin (PMI-1, PMI-2 and PMIx from Farspan) or direct"),
        }
    }
}

/// The product that a library belongs to, if that needs its own starter.
fn product(library: &str) -> Option<&'static str> {
    let suffix = library.strip_prefix("libmpi_").or(library.strip_prefix("libmpich_"))?;
    match suffix.split(['_', '.']).next()? {
        "ibm" => Some("Spectrum MPI"),
        compiler => CRAY_COMPILERS.contains(&compiler).then_some("Cray MPICH"),
    }
}

fn product_of(program: &Path) -> Option<&'static str> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
    let dynamic = elf.section_headers().iter().find(|section| section.sh_type == SHT_DYNAMIC)?;
    let names = *elf.section_headers().get(dynamic.sh_link as usize)?;
    let needed = elf.dynamic().ok()??.iter().filter(|entry| entry.d_tag == DT_NEEDED);
    let needed: Vec<usize> = needed.map(|entry| entry.d_val() as usize).collect();
    let names = elf.section_data_as_strtab(&names).ok()?;
    needed.into_iter().find_map(|offset| product(names.get(offset).ok()?))
}

impl StepSpec {
    /// Sets [`direct`](Self::direct), once the programs, directory and variables are final. If that
    /// was Farspan's own choice, gives the reason.
    pub fn choose_mpi(&mut self, mpi: Mpi) -> Option<String> {
        let reason = if mpi == Mpi::Auto { self.needs_own_starter() } else { None };
        self.direct = mpi == Mpi::Direct || reason.is_some();
        reason
    }

    pub(crate) fn needs_own_starter(&self) -> Option<String> {
        let is_operand = |word: &&std::ffi::OsString| {
            !word.as_bytes().starts_with(b"-") && !word.as_bytes().contains(&b'=')
        };
        let mut words = self
            .programs
            .iter()
            .flat_map(|program| program.argv.iter().filter(is_operand).take(1 + ARGUMENTS));
        words.find_map(|word| {
            let product = product_of(&self.find(word)?)?;
            Some(format!("{} is linked to {product}, so it runs in direct mode; --mpi builtin overrides that", word.display()))
        })
    }

    /// The executable file that `word` would name as a command, as far as can be seen from here.
    fn find(&self, word: &OsStr) -> Option<PathBuf> {
        let path = self.overrides.get("PATH").or(self.environment.get("PATH"));
        os::places_of(word, path)
            .map(|file| self.directory.join(file))
            .find(|file| os::is_runnable(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_vendors_libraries_count() {
        for cray in ["libmpi_cray.so.12", "libmpi_gnu_123.so.12", "libmpich_intel.so.3"] {
            assert_eq!(product(cray), Some("Cray MPICH"));
        }
        assert_eq!(product("libmpi_ibm.so.3"), Some("Spectrum MPI"));
        for other in ["libmpi.so.40", "libmpich.so.12", "libmpi_mpifh.so.40", "libmpi_cxx.so.40"] {
            assert_eq!(product(other), None);
        }
    }
}
