/* For calls.c and shmem_calls.c. Usage: PROGRAM PEER TRANSPORT [METRIC_REGEX], with PEERS_WORDS in the environment.
 * The includer defines `me`, barrier() and longest(seconds), the greatest over all ranks. */
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static char **arguments;
static regex_t filter;

static long begin(int argc, char **argv) {
    if (argc < 3 || !getenv("PEERS_WORDS") || regcomp(&filter, argc > 3 ? argv[3] : ".", REG_EXTENDED | REG_NOSUB))
        fprintf(stderr, "usage: PEERS_WORDS=N %s PEER TRANSPORT [METRIC_REGEX]\n", argv[0]), exit(2);
    arguments = argv;
    return atol(getenv("PEERS_WORDS"));
}
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}
static double run(int (*call)(void), long count) {
    barrier();
    double start = now();
    while (count--)
        if (!call()) printf("%s %s result FAIL wrong\n", arguments[1], arguments[2]), exit(1);
    return longest(now() - start);
}
static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* The median of nine runs of 8 ms or more. `call` says whether its result was right. */
static void time_call(const char *name, int (*call)(void)) {
    if (regexec(&filter, name, 0, NULL, 0)) return;
    long count = 1;
    double samples[9];
    while (run(call, count) < 0.008 || run(call, count) < 0.008) count *= 2;
    for (int s = 0; s < 9; s++) samples[s] = run(call, count);
    qsort(samples, 9, sizeof *samples, by_value);
    if (!me) printf("%s %s %s %.4f us\n", arguments[1], arguments[2], name, samples[4] * 1e6 / count), fflush(stdout);
}
