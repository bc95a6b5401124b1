/* The transpose, stencil and sort of Farspan's examples, as a competent MPI programmer would write them.
 * Usage: kernels PEER TRANSPORT [METRIC_REGEX]. Each prints milliseconds per repetition, and checks its result. */
#include <math.h>
#include <mpi.h>
#include <regex.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
enum { ORDER = 2000, ITERATIONS = 20, TILE = 32, SIDE = 2000, STEPS = 100, KEYS = 4000000, SORTS = 5, SAMPLES = 512 };
static int me;
static long bad;

static double now(void) { MPI_Barrier(MPI_COMM_WORLD); return MPI_Wtime(); }

/* B += transpose(A), A += 1, on blocks of rows: each block is transposed in tiles, swapped, and added. */
static double transpose(void) {
    enum { W = ORDER / RANKS };
    double (*a)[ORDER] = malloc(W * sizeof *a), (*b)[ORDER] = malloc(W * sizeof *b);
    double (*out)[W] = malloc(W * sizeof *out), (*in)[W] = malloc(W * sizeof *in);
    for (int i = 0; i < W; i++)
        for (int j = 0; j < ORDER; j++) a[i][j] = (double)(me * W + i) * ORDER + j, b[i][j] = 0;
    double start = now();
    for (int round = 0; round < ITERATIONS; round++)
        for (int phase = 0; phase < RANKS; phase++) {
            int to = (me + RANKS - phase) % RANKS, from = (me + phase) % RANKS;
            for (int i0 = 0; i0 < W; i0 += TILE)
                for (int j0 = 0; j0 < W; j0 += TILE)
                    for (int i = i0; i < W && i < i0 + TILE; i++)
                        for (int j = j0; j < W && j < j0 + TILE; j++) {
                            double x = a[i][to * W + j]++;
                            if (phase) out[j][i] = x; else b[j][me * W + i] += x;
                        }
            if (!phase) continue;
            MPI_Sendrecv(out, W * W, MPI_DOUBLE, to, 0, in, W * W, MPI_DOUBLE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < W; i++)
                for (int j = 0; j < W; j++) b[i][from * W + j] += in[i][j];
        }
    double seconds = now() - start;
    for (int i = 0; i < W; i++)
        for (int j = 0; j < ORDER; j++)
            bad += b[i][j] != ((double)j * ORDER + me * W + i) * ITERATIONS + ITERATIONS * (ITERATIONS - 1) / 2;
    return seconds / ITERATIONS;
}

/* A five-point stencil on a periodic grid, in blocks of rows. */
static double jacobi(void) {
    enum { H = SIDE / RANKS };
    double (*old)[SIDE + 2] = calloc(H + 2, sizeof *old), (*new)[SIDE + 2] = calloc(H + 2, sizeof *new);
    double angle = 2 * M_PI / SIDE;
    int up = (me + RANKS - 1) % RANKS, down = (me + 1) % RANKS;
    for (int i = 0; i < H; i++)
        for (int j = 0; j < SIDE; j++) old[i + 1][j + 1] = new[i + 1][j + 1] = sin(angle * (me * H + i)) * cos(angle * j);
    double start = now();
    for (int step = 0; step < STEPS; step++) {
        MPI_Request r[4];
        MPI_Status statuses[4];
        MPI_Irecv(old[0], SIDE + 2, MPI_DOUBLE, up, 0, MPI_COMM_WORLD, r);
        MPI_Irecv(old[H + 1], SIDE + 2, MPI_DOUBLE, down, 1, MPI_COMM_WORLD, r + 1);
        MPI_Isend(old[H], SIDE + 2, MPI_DOUBLE, down, 0, MPI_COMM_WORLD, r + 2);
        MPI_Isend(old[1], SIDE + 2, MPI_DOUBLE, up, 1, MPI_COMM_WORLD, r + 3);
        MPI_Waitall(4, r, statuses);
        for (int i = 1; i <= H; i++) {
            double *restrict next = new[i];
            old[i][0] = old[i][SIDE], old[i][SIDE + 1] = old[i][1];
            for (int j = 1; j <= SIDE; j++) next[j] = 0.25 * (old[i - 1][j] + old[i + 1][j] + old[i][j - 1] + old[i][j + 1]);
        }
        void *swap = old;
        old = new, new = swap;
    }
    double seconds = now() - start;
    for (int i = 0; i < H; i++)
        for (int j = 0; j < SIDE; j++)
            bad += fabs(old[i + 1][j + 1] - pow(cos(angle), STEPS) * sin(angle * (me * H + i)) * cos(angle * j)) > 1e-9;
    return seconds / STEPS;
}

/* Least-significant-digit radix sort in six passes, which leaves the result in `keys`. */
static void radix_sort(u64 *keys, u64 *spare, int n) {
    enum { BITS = 11, PASSES = 6, BINS = 1 << BITS };
    static int at[PASSES][BINS];
    memset(at, 0, sizeof at);
    for (int i = 0; i < n; i++)
        for (int p = 0; p < PASSES; p++) at[p][keys[i] >> p * BITS & (BINS - 1)]++;
    for (int p = 0; p < PASSES; p++) {
        for (int bin = 0, sum = 0; bin < BINS; bin++) sum += at[p][bin], at[p][bin] = sum - at[p][bin];
        for (int i = 0; i < n; i++) spare[at[p][keys[i] >> p * BITS & (BINS - 1)]++] = keys[i];
        u64 *swap = keys;
        keys = spare, spare = swap;
    }
}

/* Sample sort. Unlike Farspan's, it leaves the ranks with unequal shares. */
static double sort(void) {
    enum { N = KEYS / RANKS };
    u64 *keys = malloc(2 * N * sizeof *keys), *out = malloc((size_t)RANKS * N * sizeof *out), state = me + 1;
    u64 samples[RANKS * SAMPLES], spare[RANKS * SAMPLES];
    double seconds = 0;
    for (int round = 0; round < SORTS; round++) {
        u64 sum = 0;
        for (int i = 0; i < N; i++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            sum += keys[i] = (state ^ state >> 32) * 0xD6E8FEB86659FD93u;
        }
        double start = now();
        MPI_Allgather(keys, SAMPLES, MPI_UINT64_T, samples, SAMPLES, MPI_UINT64_T, MPI_COMM_WORLD);
        radix_sort(samples, spare, RANKS * SAMPLES);
        int nout[RANKS] = {0}, nin[RANKS], from[RANKS], to[RANKS], n = 0;
        for (int i = 0; i < N; i++) {
            int r = 0;
            for (int s = 1; s < RANKS; s++) r += keys[i] >= samples[s * SAMPLES];
            out[(size_t)r * N + nout[r]++] = keys[i];
        }
        MPI_Alltoall(nout, 1, MPI_INT, nin, 1, MPI_INT, MPI_COMM_WORLD);
        for (int r = 0; r < RANKS; r++) from[r] = r * N, to[r] = n, n += nin[r];
        MPI_Alltoallv(out, nout, from, MPI_UINT64_T, keys, nin, to, MPI_UINT64_T, MPI_COMM_WORLD);
        radix_sort(keys, out, n);
        seconds += now() - start;
        u64 before = 0;
        MPI_Exscan(keys + n - 1, &before, 1, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
        for (int i = 0; i < n; i++) sum -= keys[i], bad += keys[i] < (i ? keys[i - 1] : me ? before : 0);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        bad += sum != 0;
    }
    return seconds / SORTS;
}

int main(int argc, char **argv) {
    regex_t filter;
    if (argc < 3 || regcomp(&filter, argc > 3 ? argv[3] : ".", REG_EXTENDED | REG_NOSUB))
        return fprintf(stderr, "usage: %s PEER TRANSPORT [METRIC_REGEX]\n", argv[0]), 2;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    const char *names[] = {"transpose", "jacobi", "sort"};
    double (*kernels[])(void) = {transpose, jacobi, sort};
    for (int k = 0; k < 3; k++) {
        if (regexec(&filter, names[k], 0, NULL, 0)) continue;
        double seconds = kernels[k]();
        MPI_Allreduce(MPI_IN_PLACE, &bad, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (!me && bad) printf("%s %s %s FAIL wrong-result\n", argv[1], argv[2], names[k]);
        if (!me && !bad) printf("%s %s %s %.4f ms\n", argv[1], argv[2], names[k], seconds * 1e3);
    }
    MPI_Finalize();
    return 0;
}
