#include "check.h"

void check_heap(void) {
    CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_align(64, 0));
    CHECK(!shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2 + 2, 2));
    shmem_free(NULL);

    char *dirty = shmem_malloc(1000);
    memset(dirty, 7, 1000);
    shmem_free(dirty);
    char *clean = shmem_calloc(3000, 1);
    CHECK(clean == dirty);
    for (int i = 0; i < 3000; i++) CHECK(clean[i] == 0);

    for (size_t alignment = 2; alignment <= 32 << 20; alignment *= 8) {
        void *aligned = shmem_align(alignment, 24);
        CHECK(aligned && (uintptr_t)aligned % alignment == 0);
        shmem_free(aligned);
    }
    CHECK(!shmem_align(2ul << 30, 8));

    /* A block that must move keeps what was put there just before, and is symmetric afterwards. */
    long *block = shmem_realloc(NULL, sizeof(long)), *wall = shmem_malloc_with_hints(64, 0);
    shmem_long_p(block, me, right);
    long *moved = shmem_realloc(block, 1 << 20);
    CHECK(moved != block && *moved == left && shmem_long_g(moved, right) == me);
    CHECK(!shmem_realloc(moved, SIZE_MAX / 2) && *moved == left);
    CHECK(shmem_realloc(moved, 64) == moved && !shmem_realloc(moved, 0));
    shmem_free(wall);
    shfree(shrealloc(shmemalign(64, 8), 100));
    shmem_free(clean);
    CHECK(shmalloc(1) == dirty);
}
