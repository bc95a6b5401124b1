#include "check.h"
#include <complex.h>

#define WORLD SHMEM_TEAM_WORLD

static long *source, *dest, room, work[SHMEM_SYNC_SIZE];

static long value(int pe, long index) { return 1000003L * pe + index; }

/* No barrier follows: a collective must not touch the buffers of a PE that has not come to it. */
static void reset(void) {
    for (long i = 0; i < room; i++) source[i] = value(me, i), dest[i] = -1;
}

static void movement(long count) {
    for (int root = 0; root < npes; root += 2) {
        reset();
        CHECK(!shmem_broadcast(WORLD, dest, source, count, root) && dest[count] == -1);
        for (long i = 0; i < count; i++) CHECK(dest[i] == value(root, i));
    }
    reset();
    shmem_broadcast64(dest, source, count, npes - 1, 0, 0, npes, work);
    for (long i = 0; i < count; i++) CHECK(dest[i] == (me == npes - 1 ? -1 : value(npes - 1, i)));

    reset();
    CHECK(!shmem_fcollect(WORLD, dest, source, count) && dest[count * npes] == -1);
    for (long i = 0; i < count * npes; i++) CHECK(dest[i] == value(i / count, i % count));

    /* Each PE gives a different number, and PE 0 none. */
    long *next = dest;
    reset();
    CHECK(!shmem_collect(WORLD, dest, source, count * me / npes));
    for (int pe = 0; pe < npes; pe++)
        for (long i = 0; i < count * pe / npes; i++) CHECK(*next++ == value(pe, i));
    CHECK(*next == -1);

    reset();
    CHECK(!shmem_alltoall(WORLD, dest, source, count) && dest[count * npes] == -1);
    for (long i = 0; i < count * npes; i++) CHECK(dest[i] == value(i / count, me * count + i % count));

    long *private = malloc((2 * count * npes + 1) * sizeof(long)), *result = private + count * npes;
    memcpy(private, source, count * npes * sizeof(long));
    CHECK(!shmem_alltoall(WORLD, result, private, count) && !memcmp(result, dest, count * npes * sizeof(long)));
    free(private);

    reset();
    shmem_alltoalls64(dest, source, 2, 3, count, 0, 0, npes, work);
    for (long i = 0; i < count * npes; i++)
        CHECK(dest[2 * i] == value(i / count, 3 * (me * count + i % count)) && dest[2 * i + 1] == -1);

    reset();
    CHECK(!shmem_max_reduce(WORLD, dest, source, count) && dest[count] == -1);
    CHECK(!shmem_sum_reduce(WORLD, source, source, count) && source[count] == value(me, count));
    for (long i = 0; i < count; i++)
        CHECK(dest[i] == value(npes - 1, i) && source[i] == value(npes * (npes - 1) / 2, npes * i));
}

/* Reduces `mine`, an expression in `pe`, and compares with folding it here. */
#define REDUCES(T, op, mine, folded)                              \
    do {                                                          \
        static T in, out;                                         \
        int pe = 0;                                               \
        T a = mine;                                               \
        for (pe = 1; pe < npes; pe++) { T b = mine; a = folded; } \
        pe = me, in = mine;                                       \
        CHECK(!shmem_##op##_reduce(WORLD, &out, &in, 1) && out == a); \
    } while (0)

static void operations(void) {
    REDUCES(unsigned char, and, 0xff ^ 1 << pe, a & b);
    REDUCES(int16_t, or, 3 << pe, a | b);
    REDUCES(size_t, xor, 3ul << (40 + pe), a ^ b);
    REDUCES(signed char, min, 1 - pe, b < a ? b : a);
    REDUCES(unsigned, max, 1 - pe, b > a ? b : a);
    REDUCES(unsigned char, prod, 100 + pe, a * b);
    REDUCES(float, min, 0.5f - pe, b < a ? b : a);
    REDUCES(double, prod, 0.5 + pe, a * b);
    REDUCES(long double, sum, 1 + pe * 0x1p-58L, a + b);
    REDUCES(long double, prod, 1.5L + pe, a * b);
    REDUCES(long double, max, 1 + pe * 0x1p-58L, b > a ? b : a);
    REDUCES(long double, min, 1 - pe * 0x1p-58L, b < a ? b : a);
    REDUCES(float complex, sum, 1 + pe * I, a + b);
    REDUCES(double complex, prod, 2 + (pe + 1) * I, a * b);
}

static void active_sets(void) {
    static const int one = 1;
    static int total, scratch[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
    int size = (npes + 1 - me % 2) / 2;
    shmem_barrier(me % 2, 1, size, work);
    shmem_int_sum_to_all(&total, &one, 1, me % 2, 1, size, scratch, work);
    shmem_sync(me % 2, 1, size, work);
    CHECK(total == size && work[0] == SHMEM_SYNC_VALUE);
    shmem_collect32(NULL, NULL, 0, me, 0, 1, work);
}

void check_collectives(void) {
    long counts[] = {0, 1, 37, 1500, 70001};
    source = shmem_malloc((3 * npes * 70001 + 1) * sizeof(long));
    dest = shmem_malloc((3 * npes * 70001 + 1) * sizeof(long));
    for (int i = 0; i < 5; i++) room = 3 * npes * counts[i] + 1, movement(counts[i]);
    operations();
    active_sets();
}
