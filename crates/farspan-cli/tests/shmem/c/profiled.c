/* A program with a profiler in it, which replaces one routine and leaves the rest. */
#include <mpp/shmem.h>
#include <pshmem.h>
#include <shmemx.h>
#include <stdio.h>

static long puts_seen, box;

void shmem_long_p(long *dest, long value, int pe) {
    puts_seen++;
    pshmem_long_p(dest, value, pe);
}

int main(void) {
    shmem_init();
    shmem_pcontrol(1, "anything");
    shmem_long_p(&box, 42, !shmem_my_pe());
    shmem_barrier_all();
    printf("%ld %ld\n", puts_seen, box);
    shmem_finalize();
    return 0;
}
