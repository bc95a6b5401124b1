/* Programs that go wrong or end unusually. The argument picks one. */
#include "check.h"
#include <sys/wait.h>
#include <unistd.h>

#define WHEN(name) if (!strcmp(argv[1], name))

#ifdef VARIANT
long another_executables_variable[VARIANT] = {1};
#endif
static long variable, lock, work[SHMEM_SYNC_SIZE];
static const long constant = 1;

int main(int argc, char **argv) {
    long on_stack = 0;
    if (argc < 2) return 2;
    WHEN("before-init") shmem_long_p(&variable, 1, 0);
    start_pes(0);
    int me = _my_pe();
    WHEN("heap") {
        printf("%s\n", shmem_malloc(strtoul(argv[2], NULL, 10)) ? "fits" : "does not fit");
        return 0;
    }
    long *block = shmem_calloc(4, sizeof(long));
    shmem_team_t team;
    shmem_ctx_t ctx;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 1, 1, NULL, 0, &team);
    shmem_team_create_ctx(team, 0, &ctx);

    WHEN("unequal-malloc") shmem_malloc(100 + me);
    WHEN("unequal-fcollect") shmem_long_fcollect(SHMEM_TEAM_WORLD, block, block, 1 + me);
    WHEN("after-finalize") shmem_finalize(), shmem_quiet();
    WHEN("heap-of-another") {
        shmem_long_p(block, 7, !me);
        shmem_barrier_all();
        printf("%ld %d\n", *block, shmem_addr_accessible(&variable, !me));
    }
    WHEN("fork") {
        variable = 1;
        pid_t child = fork();
        if (child == 0) variable += 10, exit(variable == 11 ? 0 : 1);
        int status = -1;
        waitpid(child, &status, 0);
        shmem_barrier_all();
        printf("%d %ld %ld\n", status, variable, shmem_long_g(&variable, !me));
    }
    WHEN("global-exit") {
        printf("buffered on %d\n", me);
        shmem_barrier_all();
        if (me == 1) shmem_global_exit(atoi(argv[2]));
        pause();
    }
    if (me == 1) {
        WHEN("pe-too-large") printf("kept\n"), shmem_long_p(&variable, 1, 2);
        WHEN("pe-negative") shmem_long_atomic_fetch(&variable, -1);
        WHEN("pe-outside-team") shmem_ctx_long_g(ctx, &variable, 1);
        WHEN("stack-dest") shmem_putmem(&on_stack, &variable, 8, 0);
        WHEN("malloc-source") shmem_long_get(&on_stack, malloc(8), 1, 0);
        WHEN("stack-ivar") shmem_long_wait_until(&on_stack, SHMEM_CMP_NE, 0);
        WHEN("stack-signal") shmem_putmem_signal(block, block, 8, (uint64_t *)&on_stack, 1, SHMEM_SIGNAL_SET, 0);
        WHEN("stack-reduce") shmem_long_sum_reduce(team, &on_stack, block, 1);
        WHEN("stack-alltoall") shmem_long_alltoall(team, &on_stack, block, 1);
        WHEN("read-only") shmem_long_p((long *)&constant, 2, 0);
        WHEN("too-long") shmem_long_put(block, block, SIZE_MAX / 8 + 2, 0);
        WHEN("stride-too-long") shmem_long_iput(block, block, PTRDIFF_MAX, 1, 3, 0);
        WHEN("null-buffer") shmem_long_get(NULL, block, 1, 0);
        WHEN("misaligned") shmem_long_atomic_inc((long *)((char *)block + 4), 0);
        WHEN("bad-cmp") shmem_long_test(block, 77, 0);
        WHEN("bad-root") shmem_long_broadcast(team, block, block, 1, 1);
        WHEN("bad-set") shmem_barrier(0, 1, 2, work);
        WHEN("outside-set") shmem_barrier(0, 0, 1, work);
        WHEN("bad-free") shmem_free(block + 2);
        WHEN("unheld-lock") shmem_clear_lock(&lock);
        WHEN("invalid-context") shmem_ctx_long_p(SHMEM_CTX_INVALID, block, 1, 0);
        WHEN("destroyed-team") shmem_team_destroy(team), shmem_team_sync(team);
        WHEN("variable-of-another") shmem_long_p(&variable, 1, 0);
        WHEN("early-exit") return atoi(argv[2]);
    }
    shmem_barrier_all();
    /* Only the finalization at exit completes this. */
    WHEN("no-finalize") {
        if (me == 1) shmem_long_p(&variable, 5, 0);
        else shmem_long_wait(&variable, 0), printf("%ld\n", variable);
    }
    return 0;
}
