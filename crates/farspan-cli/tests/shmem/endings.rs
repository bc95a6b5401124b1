//! Misuse, the size of the heap, and the ways in which a job ends.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use farspan_testkit::Run;

use crate::{build, run};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| build("scenarios", &["scenarios.c"], &[]));

fn scenario(words: &str) -> Command {
    let mut command = run("auto", 2, &PROGRAM);
    command.args(words.split(' '));
    command
}

#[test]
fn misuse_names_the_pe_the_call_and_the_argument() {
    for (name, start, rest) in [
        ("pe-too-large", "shmem_long_p: pe is 2", "the job has PEs 0 to 1"),
        ("pe-negative", "shmem_long_atomic_fetch: pe is -1", "the job has PEs 0 to 1"),
        ("pe-outside-team", "shmem_ctx_long_g: pe is 1", "team has PEs 0 to 0"),
        ("stack-dest", "shmem_putmem: dest (0x", "on PE 0) is not symmetric"),
        ("malloc-source", "shmem_long_get: source (0x", "is not symmetric"),
        ("stack-ivar", "shmem_long_wait_until: ivar (0x", "is not symmetric"),
        ("stack-signal", "shmem_putmem_signal: sig_addr (0x", "is not symmetric"),
        ("stack-reduce", "shmem_long_sum_reduce: dest (0x", "is not symmetric"),
        ("stack-alltoall", "shmem_long_alltoall: dest (0x", "is not symmetric"),
        ("read-only", "shmem_long_p: dest (0x", "is read-only"),
        ("too-long", "shmem_long_put: dest (0x", "has fewer than"),
        ("stride-too-long", "shmem_long_iput: dest (0x", "has fewer than"),
        ("null-buffer", "shmem_long_get: dest", "is a null pointer"),
        ("misaligned", "shmem_long_atomic_inc: dest (0x", "not aligned to 8 bytes"),
        ("bad-cmp", "shmem_long_test: cmp is 77", "SHMEM_CMP_"),
        ("bad-root", "shmem_long_broadcast: PE_root is 1", "0 to 0"),
        ("bad-set", "shmem_barrier: PE_start 0, logPE_stride 1 and PE_size 2", "0 to 1"),
        ("outside-set", "shmem_barrier: PE_start 0", "leave this PE out"),
        ("bad-free", "shmem_free: ptr (0x", "did not come from shmem_malloc"),
        ("unheld-lock", "shmem_clear_lock: lock", "not held"),
        ("invalid-context", "shmem_ctx_long_p: ctx", "SHMEM_CTX_INVALID"),
        ("destroyed-team", "shmem_team_sync: team", "destroyed"),
    ] {
        scenario(name).finish().expect(1).says(&[&format!("farspan: PE 1: {start}"), rest]);
    }
}

#[test]
fn misuse_keeps_what_the_pe_had_printed() {
    assert_eq!(scenario("pe-too-large").finish().expect(1).stdout, "kept\n");
}

#[test]
fn calls_outside_init_and_finalize_are_refused() {
    let mut second_only = run("auto", 1, &PROGRAM);
    second_only.args(["nothing", ":", "-n", "1"]).arg(&*PROGRAM).arg("before-init");
    second_only.finish().expect(1).says(&["PE 1: shmem_long_p: called before shmem_init"]);
    scenario("after-finalize")
        .finish()
        .expect(1)
        .says(&["shmem_quiet: called after shmem_finalize"]);
}

#[test]
fn pes_that_disagree_are_named() {
    let both = "shmem_malloc: PE 0 asks for 100 bytes aligned to 16, but PE 1 asks for 101";
    scenario("unequal-malloc").finish().expect(1).says(&[both]);
    scenario("unequal-fcollect").finish().expect(1).says(&["shmem_long_fcollect: nelems is"]);
}

#[test]
fn global_exit_ends_every_pe_and_keeps_their_output() {
    for status in [0, 7] {
        let ended = scenario(&format!("global-exit {status}")).finish().expect(status);
        assert_eq!(ended.sorted_lines(), ["buffered on 0", "buffered on 1"]);
    }
}

#[test]
fn leaving_main_finalizes() {
    assert_eq!(run("fabric", 2, &PROGRAM).arg("no-finalize").succeed(), "5\n");
}

#[test]
fn a_pe_that_leaves_early_does_not_hang_the_rest() {
    scenario("early-exit 3").finish().expect(3);
    scenario("early-exit 0").finish().expect(1).says(&[
        "mismatched collectives",
        "reached exit without shmem_finalize",
        "reached shmem_barrier_all",
    ]);
}

#[test]
fn a_forked_child_has_variables_of_its_own() {
    assert_eq!(scenario("fork").succeed(), "0 1 1\n0 1 1\n");
}

#[test]
fn different_executables_share_only_the_heap() {
    let other = build("scenarios-variant", &["scenarios.c"], &["-DVARIANT=9999"]);
    let pair =
        |name| run("auto", 1, &PROGRAM).args([name, ":", "-n", "1"]).arg(&other).arg(name).finish();
    assert_eq!(pair("heap-of-another").expect(0).stdout, "7 0\n7 0\n");
    pair("variable-of-another").expect(1).says(&["PE 1: shmem_long_p: dest", "PE 0 runs another"]);
}

#[test]
fn the_heap_is_half_the_budget_unless_it_is_set() {
    let heap = |mib: usize, extra: usize, setting: Option<(&str, &str)>| {
        let mut alone = Command::new(&*PROGRAM);
        alone.args(["heap", &((mib << 20) + extra).to_string()]);
        alone.env("FARSPAN_MEMORY", (512 << 20).to_string()).envs(setting).finish()
    };
    for (mib, setting) in [
        (256, None),
        (400, Some(("SHMEM_SYMMETRIC_SIZE", "400m"))),
        (64, Some(("SMA_SYMMETRIC_SIZE", ".0625GB"))),
    ] {
        assert_eq!(heap(mib, 0, setting).expect(0).stdout, "fits\n");
        let refused =
            heap(mib, 1, setting).expect(0).says(&["returns NULL", "SHMEM_SYMMETRIC_SIZE"]);
        assert_eq!(refused.stdout, "does not fit\n");
    }
    for (value, why) in
        [("1G", "out of memory"), ("1e30T", "out of memory"), ("lots", "is \"lots\"")]
    {
        heap(1, 0, Some(("SHMEM_SYMMETRIC_SIZE", value)))
            .expect(1)
            .says(&["SHMEM_SYMMETRIC_SIZE", why]);
    }
}

#[test]
fn the_heaps_fit_under_a_limit_on_address_space_and_one_on_files_is_named() {
    let limited = |limit: &str| {
        let (job, mut command) = (scenario("nothing"), Command::new("prlimit"));
        command.arg(limit).arg(job.get_program()).args(job.get_args());
        command.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?)))).finish()
    };
    limited("--as=1000000000").expect(0);
    limited("--fsize=1000000").expect(1).says(&["raise `ulimit -f`"]);
}

#[test]
fn the_specifications_variables_print_at_start() {
    assert_eq!(scenario("nothing").finish().expect(0).stderr, "");
    let settings = [("SHMEM_VERSION", "1"), ("SMA_INFO", ""), ("SHMEM_DEBUG", "yes")];
    let phrases = ["OpenSHMEM 1.5", "PE 0: SHMEM_SYMMETRIC_SIZE", "PE 1: on ", "a heap of"];
    scenario("nothing").envs(settings).finish().expect(0).says(&phrases);
}
