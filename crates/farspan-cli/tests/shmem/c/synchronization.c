#include "check.h"
#include <pthread.h>

static void signals(void) {
    enum { COUNT = 20000 };
    static uint64_t arrived, empty;
    static int block[COUNT], mine[COUNT];
    for (int count = 1, round = 1; count <= COUNT; count *= 100, round++) {
        for (int i = 0; i < count; i++) mine[i] = me + round + i;
        if (round % 2) shmem_put_signal(block, mine, count, &arrived, 1, SHMEM_SIGNAL_ADD, right);
        else shmem_put_signal_nbi(block, mine, count, &arrived, round, SHMEM_SIGNAL_SET, right);
        CHECK(shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, round) == (uint64_t)round);
        for (int i = count; i--;) CHECK(block[i] == left + round + i);
        shmem_barrier_all();
    }
    shmem_putmem_signal(NULL, NULL, 0, &empty, 9, SHMEM_SIGNAL_SET, right);
    while (shmem_signal_fetch(&empty) != 9) {}
}

static void comparisons(void) {
    static int minus = -1;
    static unsigned large = -1;
    int cmps[] = {SHMEM_CMP_EQ, SHMEM_CMP_NE, SHMEM_CMP_GT, SHMEM_CMP_GE, SHMEM_CMP_LT, SHMEM_CMP_LE};
    for (int other = -2; other <= 0; other++) {
        int want[] = {-1 == other, -1 != other, -1 > other, -1 >= other, -1 < other, -1 <= other};
        for (int i = 0; i < 6; i++) CHECK(shmem_test(&minus, cmps[i], other) == want[i]);
    }
    CHECK(shmem_test(&large, SHMEM_CMP_GT, 0));
}

static void arrays(void) {
    static long flags[4];
    long values[4] = {0, 1, 0, 3};
    int odd_only[4] = {1, 0, 1, 0}, none[4] = {1, 1, 1, 1}, seen[4] = {0};
    size_t indices[4];
    CHECK(shmem_test_any(flags, 4, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX);
    CHECK(shmem_wait_until_any(flags, 4, none, SHMEM_CMP_NE, 0) == SIZE_MAX);
    CHECK(shmem_wait_until_some(flags, 0, indices, NULL, SHMEM_CMP_NE, 0) == 0);
    CHECK(shmem_test_all(flags, 4, none, SHMEM_CMP_NE, 0) && !shmem_test_all(flags, 4, NULL, SHMEM_CMP_NE, 0));
    shmem_barrier_all();
    shmem_atomic_set(flags + 1, 1, right);
    shmem_atomic_set(flags + 3, 3, right);
    CHECK(shmem_wait_until_any(flags, 4, NULL, SHMEM_CMP_GT, 1) == 3);
    shmem_wait_until_all(flags, 4, odd_only, SHMEM_CMP_NE, 0);
    CHECK(shmem_test_all_vector(flags, 4, NULL, SHMEM_CMP_EQ, values));
    CHECK(shmem_wait_until_some_vector(flags, 4, indices, odd_only, SHMEM_CMP_EQ, values) == 2);
    CHECK(indices[0] == 1 && indices[1] == 3);
    static short narrow[2] = {0, -1};
    CHECK(shmem_wait_until_any(narrow, 2, NULL, SHMEM_CMP_LT, 0) == 1);
    /* Repeated calls must come to every index that qualifies. */
    for (int i = 0; i < 200; i++) seen[shmem_test_any(flags, 4, NULL, SHMEM_CMP_GE, 0)] = 1;
    CHECK(seen[0] && seen[1] && seen[2] && seen[3]);
}

enum { THREADS = 2, TURNS = 10 };
static long lock, guarded, work[THREADS][SHMEM_SYNC_SIZE], sums[THREADS];

static void *take_turns(void *number) {
    long thread = (long)number, scratch[1];
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 4 || shmem_test_lock(&lock)) shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, npes - 1) + 1, npes - 1);
        shmem_clear_lock(&lock);
        /* The same active set, in two threads at once. */
        sums[thread] = thread + turn;
        shmem_long_sum_to_all(sums + thread, sums + thread, 1, 0, 0, npes, scratch, work[thread]);
        CHECK(sums[thread] == npes * (thread + turn));
    }
    return NULL;
}

static void locks_and_threads(void) {
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(!pthread_create(threads + i, NULL, take_turns, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    shmem_barrier_all();
    CHECK(shmem_long_g(&guarded, npes - 1) == npes * THREADS * TURNS && lock == 0);
    shmem_barrier_all();
    if (me == 0) CHECK(!shmem_test_lock(&lock));
    shmem_barrier_all();
    if (me != 0) CHECK(shmem_test_lock(&lock));
    shmem_barrier_all();
    if (me == 0) shmem_clear_lock(&lock);
}

void check_synchronization(void) {
    signals();
    comparisons();
    arrays();
    locks_and_threads();
}
