/* Uses every family of routines as the specification describes, on any number of PEs. */
#include "check.h"

int me, npes, right, left;

int main(void) {
    int provided = -1, major, minor;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor);
    shmem_info_get_name(name);
    if (shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided)) return 1;
    CHECK(provided == SHMEM_THREAD_MULTIPLE && major == 1 && minor == 5);
    CHECK(!strcmp(name, SHMEM_VENDOR_STRING));
    me = shmem_my_pe(), npes = shmem_n_pes();
    right = (me + 1) % npes, left = (me + npes - 1) % npes;
    CHECK(shmem_pe_accessible(npes - 1) && !shmem_pe_accessible(npes) && !shmem_pe_accessible(-1));
    check_heap();
    check_rma();
    check_synchronization();
    check_teams();
    check_collectives();
    int neighbours = shmem_team_n_pes(SHMEM_TEAM_SHARED);
    shmem_finalize();
    printf("passed, sharing memory with %d\n", neighbours);
    return 0;
}
