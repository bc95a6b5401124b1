//! What PyTorch, GASNet, Chapel and anything else are told.

use crate::*;

#[test]
fn the_torch_preset_sets_what_torchrun_does() {
    on_cluster(|cluster| {
        let script = "farspan run -N 2 -n 3 --preset torch sh -c \
            'echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT'";
        let done = cluster.user(script).finish().expect(0);
        let port: u16 = done.stdout.split_whitespace().last().unwrap().parse().unwrap();
        let ranks = ["0/3 0/2 0", "1/3 1/2 0", "2/3 0/1 1"];
        assert_eq!(done.sorted_lines(), ranks.map(|rank| format!("{rank} 10.77.0.1 {port}")));
    });
}

#[test]
fn the_torch_preset_leaves_gpus_unmasked() {
    let Some(desk) = Desk::new() else { return };
    for (flags, seen) in [("", ["4", "5"]), ("--preset torch", ["4,5", "4,5"])] {
        let script = format!(
            "CUDA_VISIBLE_DEVICES=4,5 farspan run -n 2 {flags} printenv CUDA_VISIBLE_DEVICES"
        );
        assert_eq!(desk.sh(&script).finish().expect(0).sorted_lines(), seen);
    }
}

#[test]
fn placeholders_are_filled_in_only_when_asked() {
    let Some(desk) = Desk::new() else { return };
    let script = r#"farspan run -n 2 --expand --env 'AT={head_addr}:{head_port}' sh -c \
        'test {memory}@$AT = $FARSPAN_MEMORY@$FARSPAN_HEAD_ADDR:$FARSPAN_HEAD_PORT && echo {rank}/{size} {{rank}}'"#;
    assert_eq!(desk.sh(script).finish().expect(0).sorted_lines(), ["0/2 {rank}", "1/2 {rank}"]);
    assert_eq!(desk.sh("farspan run echo {rank}").succeed(), "{rank}\n");
    for words in ["echo {rnak}", "--env A={rnak} true"] {
        desk.sh(&format!("farspan run --expand {words}")).finish().expect(2).says(&["{rnak}"]);
    }
}

#[test]
fn a_rank_knows_the_job_that_was_asked_for_on_its_behalf() {
    on_cluster(|cluster| {
        let script =
            "farspan run -N 2 sh -c 'squeue -h -j $SLURM_JOB_ID -o %N; echo $SLURM_JOB_NODELIST'";
        assert_eq!(cluster.user(script).succeed(), "node[1-2]\n".repeat(4));
    });
}

#[test]
fn segments_fit_the_job_unless_the_user_has_sized_them() {
    on_cluster(|cluster| {
        let sizes = "printenv GASNET_PHYSMEM_MAX GASNET_MAX_SEGSIZE CHPL_RT_MAX_HEAP_SIZE";
        let script = format!(
            "farspan run --mem 2G {sizes}; GASNET_MAX_SEGSIZE=1GB farspan run --mem 1G {sizes}"
        );
        assert_eq!(cluster.user(&script).succeed(), "1881M\n1598MB/H\n1598M\n908M\n1GB\n652M\n");
    });
}
