//! `farspan-cc`, and what it installs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use farspan_testkit::{Run, manual};

use crate::{FARSPAN, STRICT, build, farspan_cc, run, scratch, source};

#[test]
fn builds_cxx_in_one_step_or_two() {
    let whole = build("sum", &["sum.cpp"], &[]);
    assert_eq!(run("auto", 3, &whole).succeed(), "6\n6\n6\n");
    let (object, linked) = (build("sum.o", &["sum.cpp"], &["-c"]), scratch().join("sum-linked"));
    farspan_cc().arg(object).arg("-o").arg(&linked).succeed();
    assert_eq!(run("auto", 2, &linked).succeed(), "3\n3\n");
}

#[test]
fn the_headers_suit_old_c() {
    build("profiled.o", &["profiled.c"], &["-std=c89", "-c"]);
}

#[test]
fn a_generic_form_refuses_a_type_that_it_lacks() {
    let compile = |arguments: &str| {
        let mut compiler = farspan_cc().args(["-fsyntax-only", "-xc", "-"]).start();
        let call = format!("void f(long *l, float *f) {{ shmem_atomic_add({arguments}, 1, 0); }}");
        compiler.send(format!("#include <shmem.h>\n{call}\n").as_bytes());
        compiler.finish().status
    };
    assert_eq!(
        ["l", "SHMEM_CTX_DEFAULT, l", "f", "SHMEM_CTX_DEFAULT, f"].map(compile),
        [0, 0, 1, 1]
    );
}

#[test]
fn shows_its_command_and_links_only_when_asked() {
    let show = |arguments: &[&str]| {
        farspan_cc().env("FARSPAN_CC", "ccache my-cc").arg("--show").args(arguments).succeed()
    };
    let linking = show(&["a b.c"]);
    assert!(linking.starts_with("ccache my-cc -I") && linking.contains(" 'a b.c' "), "{linking}");
    assert!(
        linking.contains("-lfarspan_shmem") && !show(&["-c", "a.c"]).contains("-lfarspan_shmem")
    );
    farspan_cc().arg("-v").succeed();
    farspan_cc()
        .env("FARSPAN_CC", "no-such-cc")
        .arg("a.c")
        .finish()
        .expect(127)
        .says(&["no-such-cc"]);
    farspan_cc().finish().expect(2).says(&["Usage"]);
}

#[test]
fn an_installation_can_be_moved_and_profiled() {
    let directory = tempfile::tempdir_in(scratch()).unwrap();
    let [first, prefix, program] =
        ["first", "moved", "program"].map(|name| directory.path().join(name));
    farspan_cc().arg("--install").arg(&first).succeed();
    fs::rename(first, &prefix).unwrap();

    let mut pkg_config = Command::new("pkg-config");
    pkg_config
        .args(["--cflags", "--libs", "farspan-shmem"])
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    let (flags, wrapper) = (pkg_config.succeed(), prefix.join("bin/farspan-cc"));
    for (compiler, flags) in
        [(&*wrapper, ""), ("cc".as_ref(), &flags), (&wrapper, "--static-farspan")]
    {
        let mut command = Command::new(compiler);
        command.args(STRICT).arg(source("profiled.c")).args(flags.split_whitespace());
        command.arg("-o").arg(&program).succeed();
        assert_eq!(run("auto", 2, &program).succeed(), "1 42\n1 42\n");
    }
    fs::remove_file(prefix.join("lib/libfarspan_shmem.so")).unwrap();
    assert_eq!(run("auto", 2, &program).succeed(), "1 42\n1 42\n");
    Command::new(wrapper)
        .arg("a.c")
        .finish()
        .expect(125)
        .says(&["libfarspan_shmem.so", "--install"]);
}

#[test]
fn the_manuals_examples_run() {
    let (page, directory) = (manual::page("docs/openshmem.md"), tempfile::tempdir().unwrap());
    let here = directory.path();
    fs::write(here.join("ring.c"), page.blocks("c")[0]).unwrap();
    // This build stands for the one that the manual makes.
    fs::create_dir(here.join("target")).unwrap();
    symlink(Path::new(FARSPAN).parent().unwrap(), here.join("target/release")).unwrap();
    let mut shell = Command::new("bash");
    shell.arg("-ec").arg(page.blocks("sh").concat().replace("cargo build --release\n", ""));
    shell.current_dir(here).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", here);
    let done = shell.env("FARSPAN_SCHEDULER", "local").finish().expect(0);
    let heard = (0..4).map(|pe| format!("PE {pe} heard from {}", (pe + 3) % 4));
    let ring = done.sorted_lines().into_iter().filter(|line| line.starts_with("PE "));
    assert!(ring.eq(heard), "{}", done.stdout);
    for file in ["bin/farspan-cc", "include/farspan/mpp/shmemx.h", "lib/libfarspan_shmem.a"] {
        assert!(here.join("PREFIX").join(file).exists(), "{file}");
    }
}
