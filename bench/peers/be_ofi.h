/* Bare libfabric: one RDM endpoint, one busy-polled completion queue, no locks, no aggregation.
 * PEERS_PROV names the provider exactly; PEERS_AUTO=1 asks for FI_PROGRESS_AUTO; PEERS_WAIT_FD=1 gives the
 * queue the wait object that a runtime needs in order to sleep.
 * Operations on one's own rank use the CPU, as any runtime's would. */
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>
#include <sys/wait.h>
#define HAS_INJECT
#define OK(call) do { long rc = (call); if (rc) DIE("%s: %s", #call, fi_strerror(-rc)); } while (0)
#define POST(call) do { long rc; while ((rc = (call)) == -FI_EAGAIN) progress(); if (rc) DIE("%s: %s", #call, fi_strerror(-rc)); } while (0)

enum { RING = 8 };
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static fi_addr_t other;
static struct { char name[256]; u64 base, key; } mine, theirs;
static u64 pending, ring[RING], arrived, taken, add_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
static int boot; /* socketpair, for the address exchange only */

static void progress(void) {
    struct fi_cq_entry e[64];
    ssize_t n = fi_cq_read(cq, e, 64);
    if (n == -FI_EAVAIL) {
        struct fi_cq_err_entry err = {0};
        fi_cq_readerr(cq, &err, 0);
        DIE("completion error: %s", fi_strerror(err.err));
    }
    for (ssize_t i = 0; i < n; i++)
        if (e[i].op_context == ring) arrived++; else pending--;
}
static void post_recv(u64 *slot) { POST(fi_recv(ep, slot, 8, NULL, FI_ADDR_UNSPEC, ring)); }

static struct fi_info *find(const char *prov, u64 caps) {
    struct fi_info *hints = fi_allocinfo(), *list = NULL;
    hints->caps = caps;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(prov);
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = getenv("PEERS_AUTO") ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = getenv("PEERS_AUTO") ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    int ip = strcmp(prov, "shm") != 0;
    fi_getinfo(FI_VERSION(1, 17), ip ? "127.0.0.1" : NULL, NULL, ip ? FI_SOURCE : 0, hints, &list);
    fi_freeinfo(hints);
    while (list && strcmp(list->fabric_attr->prov_name, prov)) list = list->next; /* "tcp" also matches "tcp;ofi_rxm" */
    return list;
}
static void init(int with_heap) {
    int pair[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    me = fork() == 0;
    boot = pair[me];
    close(pair[!me]);
    const char *prov = getenv("PEERS_PROV");
    if (!prov) DIE("set PEERS_PROV");
    struct fi_info *info = find(prov, FI_MSG | FI_RMA | FI_ATOMIC);
    if (!info) has_atomics = 0, info = find(prov, FI_MSG | FI_RMA);
    if (!info) DIE("no provider %s", prov);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    struct fi_cq_attr queue = {.size = 4 * WINDOW, .format = FI_CQ_FORMAT_CONTEXT,
                               .wait_obj = getenv("PEERS_WAIT_FD") ? FI_WAIT_FD : FI_WAIT_NONE};
    OK(fi_cq_open(domain, &queue, &cq, NULL));
    OK(fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(ep));
    /* 1.17's "net" grants FI_ATOMIC and has none; its "shm" crashes on two-way delivery-complete adds. */
    if (has_atomics && fi_fetch_atomicvalid(ep, FI_UINT64, FI_SUM, &(size_t){0})) has_atomics = 0;
    if (fi_version() < FI_VERSION(2, 0) && !strcmp(prov, "shm")) add_flags = FI_COMPLETION;
    if (!me) fprintf(stderr, "libfabric %u.%u %s atomics=%d auto_progress=%d\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()),
                     prov, has_atomics, info->domain_attr->data_progress == FI_PROGRESS_AUTO);
    heap = aligned_alloc(4096, HEAP);
    OK(fi_mr_reg(domain, heap, HEAP, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    mine.key = fi_mr_key(mr);
    mine.base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (u64)heap : 0;
    OK(fi_getname(&ep->fid, mine.name, &(size_t){sizeof mine.name}));
    for (int i = 0; i < RING; i++) post_recv(ring + i);
    if (write(boot, &mine, sizeof mine) < 0 || read(boot, &theirs, sizeof theirs) != sizeof theirs) DIE("address exchange");
    if (fi_av_insert(av, theirs.name, 1, &other, 0, NULL) != 1) DIE("fi_av_insert");
}
static void fini(void) { /* keep progressing until the other rank is done too */
    char c = 0;
    if (write(boot, &c, 1) == 1)
        while (recv(boot, &c, 1, MSG_DONTWAIT) < 0) progress();
    struct fid *all[] = {&ep->fid, &mr->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (int i = 0; i < 6; i++) fi_close(all[i]);
    if (me == 0) wait(NULL);
}
static void flush(int pe) { while (pending) progress(); }
static void msg_send(u64 v) { POST(fi_inject(ep, &v, 8, other)); }
static u64 msg_recv(void) {
    while (arrived == taken) progress();
    u64 *slot = ring + taken++ % RING, v = *slot;
    post_recv(slot);
    return v;
}
static u64 allreduce(u64 v) { msg_send(v); return v + msg_recv(); }
static void barrier(void) { allreduce(0); }
static void heap_sync(void) { __sync_synchronize(); }
static void put(int pe, size_t off, const void *p, size_t n) {
    struct fi_msg_rma m = {.msg_iov = &(struct iovec){(void *)p, n}, .iov_count = 1, .addr = other,
                           .rma_iov = &(struct fi_rma_iov){theirs.base + off, n, theirs.key}, .rma_iov_count = 1};
    POST(fi_writemsg(ep, &m, FI_COMPLETION | FI_DELIVERY_COMPLETE));
    pending++;
}
/* No completion of its own: the window's last put stands for it, which relies on in-order delivery. */
static void put_inject(int pe, size_t off, const void *p, size_t n) {
    POST(fi_inject_write(ep, p, n, other, theirs.base + off, theirs.key));
}
static void get(int pe, size_t off, void *p, size_t n) {
    if (pe == me) { memcpy(p, heap + off / 8, n); return; }
    POST(fi_read(ep, p, n, NULL, other, theirs.base + off, theirs.key, NULL));
    pending++;
}
static void get_now(int pe, size_t off, void *p, size_t n) { get(pe, off, p, n); flush(pe); }
static void add(int pe, size_t off) {
    static u64 one = 1;
    if (pe == me) { __atomic_fetch_add(heap + off / 8, 1, __ATOMIC_RELAXED); return; }
    struct fi_msg_atomic m = {.msg_iov = &(struct fi_ioc){&one, 1}, .iov_count = 1, .addr = other,
                              .rma_iov = &(struct fi_rma_ioc){theirs.base + off, 1, theirs.key}, .rma_iov_count = 1,
                              .datatype = FI_UINT64, .op = FI_SUM};
    POST(fi_atomicmsg(ep, &m, add_flags));
    pending++;
}
static u64 fadd(int pe, size_t off, u64 v) {
    u64 old;
    POST(fi_fetch_atomic(ep, &v, 1, NULL, &old, NULL, other, theirs.base + off, theirs.key, FI_UINT64, FI_SUM, NULL));
    pending++;
    flush(pe);
    return old;
}
