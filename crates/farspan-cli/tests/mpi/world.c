/* An MPI program that reports its world. An argument makes the last rank misbehave. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 40100000
/* Over UCX's TCP, MPI_Finalize can wait here for a peer that has stopped listening, under any
   launcher. No setting turns that off, so this takes the place of UCX's function. */
void *ucp_disconnect_nb(void *endpoint) { return NULL; }
#endif

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    int rank, size, sum, neighbours, found, *program;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &found);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d/%d sum %d program %d local %d\n", rank, size, sum, found ? *program : -1, neighbours);
    fflush(stdout);

    if (rank == size - 1 && !strcmp(mode, "abort")) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    if (rank == size - 1 && !strcmp(mode, "leave")) return 0;
    if (!strcmp(mode, "until"))
        while (access(argv[2], F_OK)) usleep(10000);
    else
        while (*mode) pause();
    return MPI_Finalize();
}
