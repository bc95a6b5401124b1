/* The work of crates/farspan/benches/calls.rs, in MPI. Buffers are reused, as an MPI programmer would. */
#include <mpi.h>
#include <string.h>

static int me;
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static double longest(double s) { return MPI_Allreduce(MPI_IN_PLACE, &s, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD), s; }
#include "timing.h"

#define WORLD MPI_COMM_WORLD
enum { LAST = RANKS - 1 };
static long n, *mine, *values, *all, *exposed;
static int next;
static MPI_Win window;
static MPI_Datatype every_other;

static int broadcast(void) { return values[n - 1] = me, MPI_Bcast(values, n, MPI_LONG, 0, WORLD), values[n - 1] == 0; }
static int all_reduce(void) {
    values[n - 1] = me;
    MPI_Allreduce(MPI_IN_PLACE, values, n, MPI_UNSIGNED_LONG, MPI_SUM, WORLD);
    return values[n - 1] == LAST * RANKS / 2;
}
static int all_gather(void) { return MPI_Allgather(mine, n, MPI_LONG, all, n, MPI_LONG, WORLD), all[RANKS * n - 1] == LAST; }
/* The counts are the senders' to choose, so they are exchanged first. */
static int swap_parts(long *from, int *counts, int *starts) {
    int theirs[RANKS], places[RANKS], total = 0;
    MPI_Alltoall(counts, 1, MPI_INT, theirs, 1, MPI_INT, WORLD);
    for (int r = 0; r < RANKS; r++) places[r] = total, total += theirs[r];
    MPI_Alltoallv(from, counts, starts, MPI_LONG, all, theirs, places, MPI_LONG, WORLD);
    return total;
}
static int all_to_all(void) {
    int counts[RANKS], starts[RANKS] = {0};
    for (int r = 0; r < RANKS; r++) counts[r] = n / RANKS;
    return swap_parts(mine, counts, starts) == n && all[n - 1] == LAST;
}
static int exchange(void) {
    int counts[RANKS] = {0}, starts[RANKS];
    for (int r = 0; r < RANKS; r++) starts[r] = r * n;
    for (long i = 0; i < n; i++) values[i % RANKS * n + counts[i % RANKS]++] = i;
    return swap_parts(values, counts, starts) == n;
}
static int scan(void) {
    long one = 1, before = 0;
    return MPI_Exscan(&one, &before, 1, MPI_LONG, MPI_SUM, WORLD), !me || before == me;
}
static int gather(void) { return MPI_Gather(mine, 1, MPI_LONG, all, 1, MPI_LONG, 0, WORLD), me || all[LAST] == LAST; }
static int split(void) {
    MPI_Comm part;
    return MPI_Comm_split(WORLD, 0, me, &part), MPI_Comm_free(&part) == MPI_SUCCESS;
}
static void open_window(long **start, MPI_Win *made) {
    if (getenv("PEERS_WIN_CREATE")) MPI_Win_create(*start = malloc(8 * n), 8 * n, 8, MPI_INFO_NULL, WORLD, made);
    else MPI_Win_allocate(8 * n, 8, MPI_INFO_NULL, WORLD, start, made);
    for (long i = 0; i < n; i++) (*start)[i] = 1;
}
static int allocate(void) {
    long *start;
    MPI_Win made;
    open_window(&start, &made);
    MPI_Win_free(&made);
    if (getenv("PEERS_WIN_CREATE")) free(start);
    return 1;
}
static int reduce_array(void) {
    long sum = 0;
    barrier();
    for (long i = 0; i < n; i++) sum += exposed[i];
    return MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, WORLD), sum == RANKS * n;
}
static int collect(void) { return MPI_Gather(exposed, n, MPI_LONG, all, n, MPI_LONG, 0, WORLD), me || all[RANKS * n - 1] == 1; }
static int put(void) { return MPI_Put(values, n, MPI_LONG, next, 0, n, MPI_LONG, window), !MPI_Win_flush(next, window); }
static int get(void) {
    values[n - 1] = 0;
    return MPI_Get(values, n, MPI_LONG, next, 0, n, MPI_LONG, window), MPI_Win_flush(next, window), values[n - 1] == 1;
}
static int put_strided(void) { return MPI_Put(values, n / 2, MPI_LONG, next, 0, 1, every_other, window), !MPI_Win_flush(next, window); }
static int get_strided(void) {
    values[n / 2 - 1] = 0;
    return MPI_Get(values, n / 2, MPI_LONG, next, 0, 1, every_other, window), MPI_Win_flush(next, window), values[n / 2 - 1] == 1;
}
static int call(void) {
    int before = (me + LAST) % RANKS;
    long sum = 0, answer;
    for (long i = 0; i < n; i++) values[i] = 1L << 40;
    MPI_Sendrecv(values, n, MPI_LONG, next, 0, all, n, MPI_LONG, before, 0, WORLD, MPI_STATUS_IGNORE);
    for (long i = 0; i < n; i++) sum += all[i];
    MPI_Sendrecv(&sum, 1, MPI_LONG, before, 1, &answer, 1, MPI_LONG, next, 1, WORLD, MPI_STATUS_IGNORE);
    return answer == n << 40;
}

int main(int argc, char **argv) {
    n = begin(argc, argv);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &me);
    next = (me + 1) % RANKS;
    mine = malloc(8 * n), values = calloc(RANKS * n, 8), all = calloc(RANKS * n, 8);
    for (long i = 0; i < n; i++) mine[i] = me;
    time_call("broadcast", broadcast), time_call("all_reduce", all_reduce), time_call("all_gather", all_gather);
    time_call("all_to_all", all_to_all), time_call("exchange", exchange), time_call("scan", scan);
    time_call("gather", gather), time_call("split", split), time_call("allocate", allocate), time_call("call", call);
    time_call("call_nested", call);

    open_window(&exposed, &window);
    time_call("reduce_array", reduce_array), time_call("collect", collect);
    for (long i = 0; i < n; i++) values[i] = 1;
    MPI_Type_vector(n / 2, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    time_call("write", put), time_call("read", get), time_call("write_strided", put_strided), time_call("read_strided", get_strided);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
