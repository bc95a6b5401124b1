// Needs the C++ library as well as OpenSHMEM.
#include <iostream>
#include <shmem.h>

int main() {
    static long double total;
    shmem_init();
    total = shmem_my_pe() + 1;
    shmem_longdouble_sum_reduce(SHMEM_TEAM_WORLD, &total, &total, 1);
    shmem_sync_all();
    std::cout << shmem_longdouble_g(&total, 0) << std::endl;
    shmem_finalize();
}
