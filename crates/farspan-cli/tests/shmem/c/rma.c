#include "check.h"

/* One type's puts and gets, through the generic forms, on a variable with a guard on each side. */
#define TRANSFERS(T)                                                        \
    do {                                                                    \
        static T cells[9];                                                  \
        T mine[4] = {me + 1, me + 2, me + 3, me + 4}, got[5] = {0};         \
        shmem_p(cells + 1, (T)(me + 9), right);                             \
        shmem_put(ctx, cells + 2, mine, 2, right);                          \
        shmem_put_nbi(cells + 4, mine + 2, 1, right);                       \
        shmem_iput(cells + 5, mine, 2, 3, 2, right);                        \
        shmem_barrier_all();                                                \
        T want[9] = {0, left + 9, left + 1, left + 2, left + 3, left + 1, 0, left + 4, 0}; \
        for (int i = 0; i < 9; i++) CHECK(cells[i] == want[i]);             \
        CHECK(shmem_g(ctx, (const T *)cells + 1, right) == (T)(me + 9));    \
        shmem_get(got, cells + 2, 1, right);                                \
        shmem_get_nbi(ctx, got + 1, cells + 3, 1, right);                   \
        shmem_iget(got + 2, cells + 4, 2, 3, 2, right);                     \
        shmem_ctx_quiet(ctx);                                               \
        CHECK(got[0] == mine[0] && got[1] == mine[1] && got[2] == mine[2]); \
        CHECK(got[3] == 0 && got[4] == mine[3]);                            \
    } while (0)

#define COUNTS(T)                                                           \
    do {                                                                    \
        static T total, own;                                                \
        T found[2];                                                         \
        shmem_atomic_inc(&total, 0);                                        \
        shmem_atomic_add(ctx, &total, (T)-3, 0);                            \
        shmem_atomic_fetch_add(&total, 10, 0);                              \
        shmem_atomic_set(&own, 5, right);                                   \
        shmem_fence();                                                      \
        CHECK(shmem_atomic_compare_swap(&own, 4, 6, right) == 5);           \
        CHECK(shmem_atomic_compare_swap(ctx, &own, 5, (T)-7, right) == 5);  \
        CHECK(shmem_atomic_fetch_inc(&own, right) == (T)-7);                \
        shmem_atomic_swap_nbi(found, &own, 12, right);                      \
        shmem_quiet();                                                      \
        shmem_atomic_fetch_nbi(ctx, found + 1, &own, right);                \
        shmem_barrier_all();                                                \
        CHECK(found[0] == (T)-6 && found[1] == 12 && shmem_atomic_fetch(&total, 0) == (T)(8 * npes)); \
    } while (0)

static void atomics(shmem_ctx_t ctx) {
    static uint32_t bits[2] = {0xf0, 1};
    static double real = 0.5;
    static unsigned long old;
    COUNTS(int);
    COUNTS(unsigned);
    COUNTS(long long);
    COUNTS(size_t);
    CHECK(shmem_atomic_fetch_or(bits, 0x11, right) == 0xf0);
    CHECK(shmem_atomic_fetch_and(ctx, bits, 0x3f, right) == 0xf1);
    shmem_atomic_xor(bits, 0x21, right);
    CHECK(shmem_atomic_swap(&real, -1.25, right) == 0.5);
    CHECK(shmem_finc(&old, right) == 0 && shmem_ulong_fadd(&old, 2, right) == 1);
    CHECK(shmem_cswap(&old, 3, 8, right) == 3 && shmem_fetch(&old, right) == 8);
    shmem_barrier_all();
    CHECK(bits[0] == 0x10 && bits[1] == 1 && real == -1.25);
}

/* A blocking put gives its buffer back, and a fence orders puts of very different lengths. */
static void long_transfers(void) {
    enum { COUNT = 50000 };
    static long arrived;
    long *block = shmem_calloc(COUNT, sizeof(long)), *buffer = malloc(COUNT * sizeof(long));
    for (int i = 0; i < COUNT; i++) buffer[i] = me + i;
    shmem_long_p(block, -1, right);
    shmem_fence();
    shmem_put64(block, buffer, COUNT, right);
    memset(buffer, 0, COUNT * sizeof(long));
    shmem_fence();
    shmem_long_atomic_set(&arrived, 1, right);
    shmem_wait(&arrived, 0);
    for (int i = 0; i < COUNT; i++) CHECK(block[i] == left + i);
    shmem_getmem(buffer, block, COUNT * sizeof(long), right);
    for (int i = 0; i < COUNT; i++) CHECK(buffer[i] == me + i);
    shmem_free(block);
    free(buffer);
}

static void what_is_symmetric(void) {
    static const long primes[] = {2, 3, 5};
    static int initialised = 41;
    long got[2];
    shmem_long_iget(got, primes, 1, 2, 2, right);
    CHECK(got[0] == 2 && got[1] == 5 && shmem_long_g(primes + 1, right) == 3);
    CHECK(shmem_addr_accessible(&initialised, right) && !shmem_addr_accessible(got, right));
    CHECK(!shmem_addr_accessible(&initialised, npes) && !shmem_ptr(got, me));
    CHECK(shmem_ptr(&initialised, me) == &initialised);
    int *theirs = shmem_ptr(&initialised, right);
    CHECK(!theirs == (shmem_team_translate_pe(SHMEM_TEAM_WORLD, right, SHMEM_TEAM_SHARED) < 0));
    if (theirs) ++*theirs;
    else shmem_int_atomic_inc(&initialised, right);
    shmem_barrier_all();
    CHECK(initialised == 42);
    shmem_putmem(NULL, NULL, 0, right);
    shmem_int_iget(NULL, NULL, 1, 1, 0, right);
}

void check_rma(void) {
    shmem_ctx_t ctx;
    CHECK(!shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) && ctx != SHMEM_CTX_DEFAULT);
    TRANSFERS(char);
    TRANSFERS(unsigned short);
    TRANSFERS(float);
    TRANSFERS(ptrdiff_t);
    TRANSFERS(long double);
    atomics(ctx);
    shmem_ctx_destroy(ctx);
    long_transfers();
    what_is_symmetric();
}
