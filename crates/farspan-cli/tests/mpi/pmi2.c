/* A client of Slurm's PMI-2 library, as Chapel and GASNet are: each rank reads its neighbour's value. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) if (call) return fprintf(stderr, "%s failed\n", #call), 1

int main(int argc, char **argv) {
    int spawned, size, rank, program, length, found;
    char job[256], key[32], value[PMI2_MAX_VALLEN], mapping[PMI2_MAX_VALLEN], leader[32];

    MUST(PMI2_Init(&spawned, &size, &rank, &program));
    MUST(PMI2_Job_GetId(job, sizeof job));
    if (argc > 1 && rank == size - 1) PMI2_Abort(1, argv[1]);
    sprintf(key, "key-%d", rank);
    sprintf(value, "from;%d", rank);
    MUST(PMI2_KVS_Put(key, value));
    if (!atoi(getenv("FARSPAN_LOCAL_RANK"))) MUST(PMI2_Info_PutNodeAttr("leader", key));
    MUST(PMI2_Info_GetNodeAttr("leader", leader, sizeof leader, &found, 1));
    MUST(PMI2_KVS_Fence());
    sprintf(key, "key-%d", (rank + 1) % size);
    MUST(PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length));
    MUST(PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found));
    printf("%d/%d %s %s %s\n", rank, size, value, leader, mapping);
    return PMI2_Finalize();
}
