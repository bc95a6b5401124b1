/* One driver, one workload, two ranks. Build with -DBACKEND='"be_NAME.h"'.
 * -DRANKS, -DTABLE_MIB and -DSKEWED vary the work; with more than two ranks only the MPI backend runs,
 * and only the metrics in which all ranks take part mean anything.
 * Usage: bench PEER TRANSPORT [METRIC_REGEX]   or   bench hello
 *
 * A backend sets `me`, `heap` (HEAP bytes the other rank can reach) and the has_* flags, and gives
 *   init(with_heap) fini() barrier() allreduce(v) heap_sync()
 *   put() get() add()   nonblocking; flush(pe) completes them AT THE TARGET (pe < 0: all ranks)
 *   get_now() fadd()    blocking
 *   msg_send(v) msg_recv()   8 bytes to/from the other rank
 * A figure is the median of SAMPLES timed runs of at least MIN_S each; a wrong result prints FAIL. */
#define _GNU_SOURCE
#include <regex.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifndef RANKS
#define RANKS 2
#endif
#ifndef TABLE_MIB
#define TABLE_MIB 8
#endif
#ifndef SKEWED
#define SKEWED 0
#endif

typedef uint64_t u64;
typedef uint32_t u32;
enum {
    SLOTS = TABLE_MIB << 17, /* u64 table slots per rank, block-distributed */
    HOT = 4096,      /* the slots, on rank 0, that get half of a skewed stream */
    NIDX = SLOTS,    /* random indices per rank, used cyclically */
    WINDOW = 1024,   /* nonblocking operations between flushes */
    CHUNK = 1 << 16, /* indices per Alltoallv in the aggregated versions */
    MIB = 1 << 20, HEAP = SLOTS * 8, SAMPLES = 9,
};
static const double MIN_S = 0.008, BUSY_S = 0.1;
static int me, has_rma = 1, has_atomics = 1;
static u64 *heap;
#define DIE(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

#include BACKEND

static const char *peer, *transport;
static regex_t filter;
static u64 *buf, bad, done; /* private buffer; wrong results seen; operations so far in this metric */
static u32 *idx;

static double seconds(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}
static double now(void) { return seconds(CLOCK_MONOTONIC); }
static void spin(double s) { for (double end = now() + s; now() < end;) {} }
static u64 mix(u64 x) { /* lamellar/main.rs has the same function */
    x = (x + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93u;
    return x ^ x >> 32;
}
static u32 index_of(int rank, u64 i) {
    u64 r = mix((u64)rank * NIDX + i);
    return SKEWED && r >> 63 ? r % HOT : r % ((u64)RANKS * SLOTS);
}
static u64 value_of(u64 slot) { return 3 * slot + 1; }
static u64 min(u64 a, u64 b) { return a < b ? a : b; }
static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}
static void sync_all(void) { heap_sync(); barrier(); heap_sync(); }
static u64 loopback_bytes(void) {
    char line[512];
    unsigned long n = 0;
    FILE *f = fopen("/proc/net/dev", "r");
    while (f && fgets(line, sizeof line, f) && sscanf(line, " lo: %lu", &n) != 1) {}
    if (f) fclose(f);
    return n;
}

/* ---- The work: n operations each, starting at operation number `done`. ---- */
static void put8(u64 n) {
    for (u64 i = 0; i < n && me == 0; i++) { buf[0] = done + i + 1; put(1, 0, buf, 8); flush(1); }
}
static void get8(u64 n) {
    for (u64 i = 0; i < n && me == 0; i++) {
        get_now(1, i % 8 * 8, buf, 8);
        bad += buf[0] != value_of(SLOTS + i % 8);
    }
}
static void fadd8(u64 n) { for (u64 i = 0; i < n && me == 0; i++) bad += fadd(1, 0, 1) != done + i; }
static void put1m(u64 n) {
    for (u64 i = 0; i < n && me == 0; i++) { buf[0] = done + i + 1; put(1, 0, buf, MIB); flush(1); }
}
static void get1m(u64 n) {
    for (u64 i = 0; i < n && me == 0; i++) {
        buf[MIB / 8 - 1] = 0;
        get_now(1, 0, buf, MIB);
        bad += buf[MIB / 8 - 1] != value_of(SLOTS + MIB / 8 - 1);
    }
}
static inline void put_windows(u64 n, void (*post)(int, size_t, const void *, size_t)) {
    for (u64 i = 0; i < n && me == 0; i += WINDOW) {
        for (u64 j = 0; j < WINDOW; j++) {
            buf[j] = done + i + j + 1;
            (j + 1 < WINDOW ? post : put)(1, j * 8, buf + j, 8);
        }
        flush(1);
    }
}
static void put_rate(u64 n) { put_windows(n, put); }
#ifdef HAS_INJECT
static void inject_rate(u64 n) { put_windows(n, put_inject); }
#endif
static void histo(u64 n) {
    for (u64 i = 0; i < n; i += WINDOW) {
        const u32 *x = idx + (done + i) % NIDX;
        for (u64 j = 0; j < WINDOW; j++) add(x[j] / SLOTS, x[j] % SLOTS * 8);
        flush(-1);
    }
    barrier();
}
static void gather(u64 n) {
    for (u64 i = 0; i < n; i += WINDOW) {
        const u32 *x = idx + (done + i) % NIDX;
        for (u64 j = 0; j < WINDOW; j++) get(x[j] / SLOTS, x[j] % SLOTS * 8, buf + j, 8);
        flush(-1);
        for (u64 j = 0; j < WINDOW; j++) bad += buf[j] != value_of(x[j]);
    }
    barrier();
}
#ifdef HAS_ALLTOALLV
/* Sort a chunk by owner, ship it, let the owner work with plain loads and stores. */
static inline void aggregated(u64 n, int fetch) {
    static u32 out[RANKS * CHUNK], in[RANKS * CHUNK], place[CHUNK];
    static u64 reply[RANKS * CHUNK], got[RANKS * CHUNK];
    int at[RANKS];
    for (int r = 0; r < RANKS; r++) at[r] = r * CHUNK;
    for (u64 i = 0; i < n; i += CHUNK) {
        const u32 *x = idx + (done + i) % NIDX;
        int nout[RANKS] = {0}, nin[RANKS];
        for (u64 j = 0; j < CHUNK; j++) {
            u32 p = x[j] / SLOTS * CHUNK + nout[x[j] / SLOTS]++;
            out[p] = x[j] % SLOTS;
            if (fetch) place[j] = p;
        }
        MPI_Alltoall(nout, 1, MPI_INT, nin, 1, MPI_INT, MPI_COMM_WORLD);
        MPI_Alltoallv(out, nout, at, MPI_UINT32_T, in, nin, at, MPI_UINT32_T, MPI_COMM_WORLD);
        for (int r = 0; r < RANKS; r++)
            for (int j = at[r]; j < at[r] + nin[r]; j++)
                if (fetch) reply[j] = heap[in[j]]; else heap[in[j]]++;
        if (!fetch) continue;
        MPI_Alltoallv(reply, nin, at, MPI_UINT64_T, got, nout, at, MPI_UINT64_T, MPI_COMM_WORLD);
        for (u64 j = 0; j < CHUNK; j++) bad += got[place[j]] != value_of(x[j]);
    }
    barrier();
}
static void histo_agg(u64 n) { aggregated(n, 0); }
static void gather_agg(u64 n) { aggregated(n, 1); }
#endif
#ifdef HAS_STREAM
static void stream1m(u64 n) {
    for (u64 i = 0; i < n; i++)
        if (me == 0) { buf[0] = done + i + 1; stream_send(buf, MIB); } else stream_recv(heap, MIB);
    barrier();
}
#endif
static void rtt(u64 n) {
    for (u64 v = done + 1; v <= done + n; v++)
        if (me == 0) { msg_send(v); bad += msg_recv() != v + 1; } else msg_send(msg_recv() + 1);
}
static void barriers(u64 n) { while (n--) barrier(); }
static void allreduces(u64 n) { for (u64 i = 0; i < n; i++) bad += allreduce(i + me) != RANKS * i + RANKS * (RANKS - 1) / 2; }

/* ---- Checks of the final state, on top of those made inside the loops. ---- */
static void check_count(void) { bad += me == 1 && heap[0] != done; }
static void check_put1m(void) {
    check_count();
    for (u64 i = 1; i < MIB / 8 && me == 1; i++) bad += heap[i] != mix(i);
}
static void check_get1m(void) { for (u64 i = 0; i < MIB / 8 && me == 0; i++) bad += buf[i] != value_of(SLOTS + i); }
static void check_window(void) { for (u64 j = 0; j < WINDOW && me == 1; j++) bad += heap[j] != done - WINDOW + j + 1; }
static void check_histo(void) { /* replay all ranks' updates backwards: every slot must reach zero */
    for (int r = 0; r < RANKS; r++)
        for (u64 i = 0; i < min(done, NIDX); i++) {
            u32 x = index_of(r, i);
            if (x / SLOTS == (u32)me) heap[x % SLOTS] -= done / NIDX + (i < done % NIDX);
        }
    for (u64 i = 0; i < SLOTS; i++) bad += heap[i] != 0;
}
static void check_barrier(void) { /* nobody may leave before the late rank has arrived */
    if (me == 1) spin(0.002);
    u64 arrived = now() * 1e9;
    barrier();
    u64 left = now() * 1e9;
    bad += left < allreduce(me == 1 ? arrived : 0);
}

enum kind { USEC, GBPS, MOPS, MOPS_ALL };
enum start { ZEROS, VALUES };

static int begin(const char *name, enum start start) {
    if (regexec(&filter, name, 0, NULL, 0)) return 0;
    for (u64 i = 0; i < SLOTS; i++) heap[i] = start == VALUES ? value_of((u64)me * SLOTS + i) : 0;
    for (u64 i = 0; i < MIB / 8; i++) buf[i] = mix(i);
    bad = done = 0;
    sync_all();
    return 1;
}
static void report(const char *name, double v, const char *unit, const char *failure) {
    if (allreduce(bad)) failure = "wrong-result";
    if (me) return;
    if (failure) printf("%s %s %s FAIL %s\n", peer, transport, name, failure);
    else printf("%s %s %s %.*f %s\n", peer, transport, name, v < 1 ? 3 : v < 100 ? 2 : 0, v, unit);
    fflush(stdout);
}
static double timed(void (*work)(u64), u64 n) { /* rank 0's time; rank 1 waits inside the library */
    barrier();
    double t = now();
    work(n);
    t = now() - t;
    done += n;
    barrier();
    u64 longest = 0; /* ranks that take turns on a CPU start their clocks late, so of those the longest counts */
    for (int r = 0; r < (RANKS > 2 ? RANKS : 1); r++) {
        u64 theirs = allreduce(me == r ? t * 1e9 : 0);
        if (theirs > longest) longest = theirs;
    }
    return longest * 1e-9;
}
static void metric(const char *name, enum kind kind, enum start start, u64 n, void (*work)(u64), void (*check)(void)) {
    if (!begin(name, start)) return;
    u64 wire = loopback_bytes();
    double t[SAMPLES];
    timed(work, n); /* warm-up: connections, page faults */
    while (timed(work, n) < MIN_S || timed(work, n) < MIN_S) n *= 2;
    for (int s = 0; s < SAMPLES; s++) t[s] = timed(work, n) / n;
    qsort(t, SAMPLES, sizeof *t, by_value);
    sync_all();
    if (check) check();
    /* Libraries quietly fall back to shared memory, so see that the bytes took the stated route. */
    wire = loopback_bytes() - wire;
    int on_wire = wire >= done * (kind == GBPS ? MIB : 1), want_wire = !strncmp(transport, "tcp", 3);
    double s = t[SAMPLES / 2];
    double v[] = {s * 1e6, MIB / s * 1e-9, 1e-6 / s, RANKS * 1e-6 / s};
    const char *unit[] = {"us", "GB/s", "Mop/s", "Mop/s"};
    report(name, v[kind], unit[kind], on_wire != want_wire ? "wrong-transport" : NULL);
}

/* Rank 1 computes for BUSY_S and makes no library call. 10 ms in, rank 0 does one operation.
 * About 90000 us means that it had to wait for the target to call the library again. */
static void busy(const char *name, char op) {
    if (!begin(name, VALUES)) return;
    double t[3];
    int early = 0;
    if (me == 0) get_now(1, 8, buf, 8); /* connect first */
    for (u64 s = 0; s < 3; s++) {
        sync_all();
        spin(me == 1 ? BUSY_S : 0.01);
        u64 landed = me == 1 && *(volatile u64 *)heap == s;
        t[s] = now();
        if (me == 0 && op == 'p') { buf[0] = s; put(1, 0, buf, 8); flush(1); }
        if (me == 0 && op == 'g') { get_now(1, 0, buf, 8); bad += buf[0] != value_of(SLOTS); }
        if (me == 0 && op == 'a') bad += fadd(1, 0, 1) != value_of(SLOTS) + s;
        t[s] = now() - t[s];
        sync_all();
        landed = allreduce(landed);
        bad += op == 'p' && me == 1 && heap[0] != s;
        early += op == 'p' && t[s] < BUSY_S / 2 && !landed; /* "complete", yet not in the target's memory */
    }
    qsort(t, 3, sizeof *t, by_value);
    report(name, t[1] * 1e6, "us", early > 1 ? "completed-before-visible" : NULL);
}

static void pin(void) { /* this thread only, to the me-th allowed CPU; library threads stay free */
    cpu_set_t all, one;
    sched_getaffinity(0, sizeof all, &all);
    if (CPU_COUNT(&all) < 2) DIE("need two CPUs (and a launcher that does not bind)");
    CPU_ZERO(&one);
    for (int c = 0, k = 0; c < CPU_SETSIZE; c++)
        if (CPU_ISSET(c, &all) && k++ == me) CPU_SET(c, &one);
    sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "hello")) {
        init(0);
        barrier();
        printf("hello from %d\n", me);
        fflush(stdout);
        fini();
        return 0;
    }
    if (argc < 3 || regcomp(&filter, argc > 3 ? argv[3] : ".", REG_EXTENDED | REG_NOSUB))
        DIE("usage: %s PEER TRANSPORT [METRIC_REGEX] | hello", argv[0]);
    peer = argv[1], transport = argv[2];
    init(1);
    if (RANKS == 2) pin();
    buf = aligned_alloc(4096, MIB), idx = malloc(NIDX * sizeof *idx);
    for (u64 i = 0; i < NIDX; i++) idx[i] = index_of(me, i);
    double wall = now(), cpu = seconds(CLOCK_THREAD_CPUTIME_ID);

    metric("rtt", USEC, ZEROS, 1, rtt, NULL);
    metric("barrier", USEC, ZEROS, 1, barriers, check_barrier);
    metric("allreduce", USEC, ZEROS, 1, allreduces, NULL);
#ifdef HAS_STREAM
    metric("stream1m", GBPS, ZEROS, 1, stream1m, check_put1m);
#endif
#ifdef HAS_ALLTOALLV
    metric("histo_agg", MOPS_ALL, ZEROS, CHUNK, histo_agg, check_histo);
    metric("gather_agg", MOPS_ALL, VALUES, CHUNK, gather_agg, NULL);
#endif
    if (has_rma) {
        metric("put8", USEC, ZEROS, 1, put8, check_count);
        metric("get8", USEC, VALUES, 1, get8, NULL);
        if (has_atomics) metric("fadd8", USEC, ZEROS, 1, fadd8, check_count);
        metric("put1m", GBPS, ZEROS, 1, put1m, check_put1m);
        metric("get1m", GBPS, VALUES, 1, get1m, check_get1m);
        busy("busy_put", 'p');
        busy("busy_get", 'g');
        if (has_atomics) busy("busy_fadd", 'a');
        metric("put_rate", MOPS, ZEROS, WINDOW, put_rate, check_window);
#ifdef HAS_INJECT
        metric("inject_rate", MOPS, ZEROS, WINDOW, inject_rate, check_window);
#endif
        metric("gather", MOPS_ALL, VALUES, WINDOW, gather, NULL);
        if (has_atomics) metric("histo", MOPS_ALL, ZEROS, WINDOW, histo, check_histo);
    }
    /* Ranks busy-poll, so well under 100% means they shared their cores: distrust this job's figures. */
    bad = 0;
    report("cpu_share", allreduce(100 * (seconds(CLOCK_THREAD_CPUTIME_ID) - cpu) / (now() - wall)) / (double)RANKS, "%", NULL);
    barrier();
    fini();
    return 0;
}
