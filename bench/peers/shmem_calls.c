/* One routine of each family of OpenSHMEM that bench.c leaves out, on two PEs, in the forms of version 1.4. */
#include <shmem.h>

static int me;
static long n, *source, *dest, *work[2], sync_words[2][SHMEM_SYNC_SIZE], counter, lock;
static void barrier(void) { shmem_barrier_all(); }
static double longest(double seconds) {
    static double mine;
    mine = seconds;
    barrier();
    double theirs = shmem_double_g(&mine, !me);
    barrier();
    return theirs > seconds ? theirs : seconds;
}
#include "timing.h"

/* Back-to-back collectives must alternate their work arrays. */
static int turn;
static long *next_sync(void) { return sync_words[turn ^= 1]; }

static int broadcast(void) { return shmem_broadcast64(dest, source, n, 0, 0, 0, 2, next_sync()), barrier(), !me || dest[n - 1] == 1; }
static int fcollect(void) { return shmem_fcollect64(dest, source, n, 0, 0, 2, next_sync()), dest[2 * n - 1] == 2; }
static int collect(void) { return shmem_collect64(dest, source, n, 0, 0, 2, next_sync()), dest[2 * n - 1] == 2; }
static int alltoall(void) { return shmem_alltoall64(dest, source, n / 2, 0, 0, 2, next_sync()), dest[n - 1] == 2; }
static int sum(void) {
    long *sync = next_sync();
    return shmem_long_sum_to_all(dest + turn * n, source, n, 0, 0, 2, work[turn], sync), dest[turn * n + n - 1] == 3;
}
static int put(void) { return shmem_long_put(dest, source, n, !me), shmem_quiet(), 1; }
static int get(void) { return shmem_long_get(dest, source, n, !me), dest[n - 1] == 2 - me; }
/* Between nodes the peer sends each element on its own, so these are kept short. */
static long spaced(void) { return n < 4000 ? n / 2 : 2000; }
static int iput(void) { return shmem_long_iput(dest, source, 2, 1, spaced(), !me), shmem_quiet(), 1; }
static int iget(void) { return shmem_long_iget(dest, source, 1, 2, spaced(), !me), dest[spaced() - 1] == 2 - me; }
static int allocate(void) {
    long *made = shmem_malloc(8 * n);
    return shmem_free(made), made != NULL;
}
static int compare_swap(void) { return shmem_long_atomic_compare_swap(&counter, 0, 0, !me) == 0; }
static int locking(void) { return shmem_set_lock(&lock), shmem_clear_lock(&lock), 1; }

int main(int argc, char **argv) {
    n = begin(argc, argv);
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) sync_words[0][i] = sync_words[1][i] = SHMEM_SYNC_VALUE;
    shmem_init();
    me = shmem_my_pe();
    source = shmem_malloc(8 * n), dest = shmem_calloc(2 * n, 8);
    for (int k = 0; k < 2; k++) work[k] = shmem_malloc(8 * (n / 2 + 1 + SHMEM_REDUCE_MIN_WRKDATA_SIZE));
    for (long i = 0; i < n; i++) source[i] = me + 1;
    time_call("broadcast", broadcast), time_call("fcollect", fcollect), time_call("collect", collect);
    time_call("alltoall", alltoall), time_call("sum", sum), time_call("put", put), time_call("get", get);
    time_call("iput", iput), time_call("iget", iget), time_call("malloc", allocate);
    time_call("compare_swap", compare_swap), time_call("lock", locking);
    shmem_finalize();
    return 0;
}
