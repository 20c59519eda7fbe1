/* A preload that gives Soft-RoCE's verbs the costs of an adapter whose firmware serves them.
 *
 * A command that changes something sleeps for 1 ms, and a query for 0.2 ms. A registration sleeps
 * for 0.25 us more for each page. These are assumed costs, and not measured ones.
 *
 * If ADAPTER_LOG names a file, each call appends a line to it, before it sleeps:
 *
 *   THREAD TURN CALL MICROSECONDS BYTES
 *
 * TURN is a number that no other thread has, and changes at each call to epoll_wait. So the calls that
 * share it are what one event loop did without looking at its descriptors.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* The header hides these functions behind macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum { CHANGE_US = 1000, QUERY_US = 200, BYTES_PER_US = 16384 };

static int log_file = -1;
static unsigned long turns;
static __thread unsigned long turn;
/* libibverbs makes some of these calls from within others. */
static __thread int depth;
static struct ibv_context_ops provider;

__attribute__((constructor)) static void open_log(void)
{
    const char *path = getenv("ADAPTER_LOG");
    if (path && (log_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)) < 0) {
        perror(path);
        exit(1);
    }
}

static void charge(const char *call, long microseconds, size_t bytes)
{
    microseconds += bytes / BYTES_PER_US;
    if (log_file >= 0) {
        char thread[16], line[128];
        prctl(PR_GET_NAME, thread);
        turn = turn ?: __atomic_add_fetch(&turns, 1, __ATOMIC_RELAXED);
        int length = snprintf(line, sizeof line, "%s %lu %s %ld %zu\n", thread, turn, call, microseconds, bytes);
        if (write(log_file, line, length) != length)
            abort();
    }
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (nanosleep(&left, &left) && errno == EINTR)
        continue;
}

/* Most calls also have a version 1.0, which takes other structures. */
static void *find(const char *name)
{
    return dlvsym(RTLD_NEXT, name, "IBVERBS_1.1") ?: dlsym(RTLD_NEXT, name);
}

#define CHARGED(name, call, microseconds, bytes, ...) ({ \
    static typeof(name) *real;                           \
    if (!real)                                           \
        real = find(#name);                              \
    if (!depth++)                                        \
        charge(call, microseconds, bytes);               \
    __auto_type result = real(__VA_ARGS__);              \
    depth--;                                             \
    result;                                              \
})
#define CHANGE(name, ...) CHARGED(name, #name, CHANGE_US, 0, __VA_ARGS__)
#define QUERY(name, ...) CHARGED(name, #name, QUERY_US, 0, __VA_ARGS__)
#define REGISTER(name, ...) CHARGED(name, "ibv_reg_mr", CHANGE_US, length, __VA_ARGS__)

int epoll_wait(int poll, struct epoll_event *events, int room, int timeout)
{
    static typeof(epoll_wait) *real;
    if (!real)
        real = dlsym(RTLD_NEXT, "epoll_wait");
    turn = 0;
    return real(poll, events, room, timeout);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *domain, enum ibv_mw_type type)
{
    charge("ibv_alloc_mw", CHANGE_US, 0);
    return provider.alloc_mw(domain, type);
}

static int dealloc_mw(struct ibv_mw *window)
{
    charge("ibv_dealloc_mw", CHANGE_US, 0);
    return provider.dealloc_mw(window);
}

/* The calls for memory windows are inline, and go through the context. */
struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = CHANGE(ibv_open_device, device);
    if (context && context->ops.alloc_mw) {
        provider = context->ops;
        context->ops.alloc_mw = alloc_mw;
        context->ops.dealloc_mw = dealloc_mw;
    }
    return context;
}

int ibv_close_device(struct ibv_context *context) { return CHANGE(ibv_close_device, context); }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return CHANGE(ibv_alloc_pd, context); }
int ibv_dealloc_pd(struct ibv_pd *domain) { return CHANGE(ibv_dealloc_pd, domain); }
int ibv_destroy_cq(struct ibv_cq *queue) { return CHANGE(ibv_destroy_cq, queue); }
int ibv_destroy_srq(struct ibv_srq *queue) { return CHANGE(ibv_destroy_srq, queue); }
int ibv_destroy_qp(struct ibv_qp *pair) { return CHANGE(ibv_destroy_qp, pair); }
int ibv_dereg_mr(struct ibv_mr *region) { return CHANGE(ibv_dereg_mr, region); }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own,
                             struct ibv_comp_channel *channel, int vector)
{
    return CHANGE(ibv_create_cq, context, entries, own, channel, vector);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attributes)
{
    return CHANGE(ibv_create_srq, domain, attributes);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
    return CHANGE(ibv_create_qp, domain, attributes);
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask)
{
    return CHANGE(ibv_modify_qp, pair, attributes, mask);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access)
{
    return REGISTER(ibv_reg_mr, domain, start, length, access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *domain, void *start, size_t length, uint64_t address, int access)
{
    return REGISTER(ibv_reg_mr_iova, domain, start, length, address, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length, uint64_t address,
                                unsigned access)
{
    return REGISTER(ibv_reg_mr_iova2, domain, start, length, address, access);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    return QUERY(ibv_query_device, context, attributes);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes)
{
    return QUERY(ibv_query_port, context, port, attributes);
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    return QUERY(ibv_query_pkey, context, port, index, key);
}

int ibv_query_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask, struct ibv_qp_init_attr *initial)
{
    return QUERY(ibv_query_qp, pair, attributes, mask, initial);
}
