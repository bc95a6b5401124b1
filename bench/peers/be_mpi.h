/* MPI-3 passive-target RMA: one lock_all epoch, completed with flushes. */
#include <mpi.h>
#define HAS_ALLTOALLV
static MPI_Win win = MPI_WIN_NULL;

static void init(int with_heap) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    if (!with_heap) return;
    MPI_Info info; /* what an expert would promise, so that hardware atomics may be used */
    MPI_Info_create(&info);
    MPI_Info_set(info, "accumulate_ordering", "none");
    MPI_Info_set(info, "accumulate_ops", "same_op");
    MPI_Info_set(info, "which_accumulate_ops", "sum");
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    if (getenv("PEERS_WIN_CREATE")) { /* private memory: leaves the library no shared-memory short cut */
        heap = aligned_alloc(4096, HEAP);
        MPI_Win_create(heap, HEAP, 1, info, MPI_COMM_WORLD, &win);
    } else
        MPI_Win_allocate(HEAP, 1, info, MPI_COMM_WORLD, &heap, &win);
    MPI_Info_free(&info);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
}
static void fini(void) {
    if (win != MPI_WIN_NULL) { MPI_Win_unlock_all(win); MPI_Win_free(&win); }
    MPI_Finalize();
}
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void heap_sync(void) { MPI_Win_sync(win); }
static u64 allreduce(u64 v) { u64 r; MPI_Allreduce(&v, &r, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD); return r; }
static void flush(int pe) { /* not flush_all: in MPICH 4.0.2 it can return before the gets have landed */
    if (pe >= 0) MPI_Win_flush(pe, win);
    else for (int r = 0; r < RANKS; r++) MPI_Win_flush((me + r) % RANKS, win);
}
static void put(int pe, size_t off, const void *p, size_t n) { MPI_Put(p, n, MPI_BYTE, pe, off, n, MPI_BYTE, win); }
static void get(int pe, size_t off, void *p, size_t n) { MPI_Get(p, n, MPI_BYTE, pe, off, n, MPI_BYTE, win); }
static void get_now(int pe, size_t off, void *p, size_t n) { get(pe, off, p, n); MPI_Win_flush_local(pe, win); }
static void add(int pe, size_t off) {
    static const u64 one = 1;
    MPI_Accumulate(&one, 1, MPI_UINT64_T, pe, off, 1, MPI_UINT64_T, MPI_SUM, win);
}
static u64 fadd(int pe, size_t off, u64 v) {
    u64 old;
    MPI_Fetch_and_op(&v, &old, MPI_UINT64_T, pe, off, MPI_SUM, win);
    MPI_Win_flush_local(pe, win);
    return old;
}
static void msg_send(u64 v) { MPI_Send(&v, 1, MPI_UINT64_T, !me, 0, MPI_COMM_WORLD); }
static u64 msg_recv(void) { u64 v; MPI_Recv(&v, 1, MPI_UINT64_T, !me, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); return v; }
