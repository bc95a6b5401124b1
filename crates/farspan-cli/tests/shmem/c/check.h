/* What the test programs share. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "PE %d: %s:%d: %s\n", shmem_my_pe(), __FILE__, __LINE__, #condition); \
            exit(99);                                                                           \
        }                                                                                       \
    } while (0)

/* This PE, the number of PEs, and its neighbours in a ring. */
extern int me, npes, right, left;

void check_collectives(void);
void check_heap(void);
void check_rma(void);
void check_synchronization(void);
void check_teams(void);
