/* A preload that answers RDMA netlink for one simulated adapter, sim0.
 *
 * The process ADAPTER_OWNER has ADAPTER_QUEUE_PAIRS connected queue pairs there, which all keep
 * sending. Each one that is read takes 0.2 ms, as a command to firmware does. The count of those so
 * far goes to stderr after each dump.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))
#define ATTR(name) RDMA_NLDEV_ATTR_##name

enum { QUERY_MICROSECONDS = 200, PER_DATAGRAM = 256, RC = 2, RTS = 3 };

/* weftd has one request at a time on each thread. */
static __thread int own = -1, command, is_dump;
static __thread uint32_t next;
static __thread char *end;
static unsigned long queries;

static uint32_t setting(const char *name) { return atoi(getenv(name)); }

static struct nlattr *put(int kind, const void *value, size_t length)
{
    struct nlattr *attribute = (struct nlattr *)end;
    memset(end, 0, NLA_HDRLEN + NLA_ALIGN(length));
    *attribute = (struct nlattr){NLA_HDRLEN + length, kind};
    memcpy(end + NLA_HDRLEN, value, length);
    end += NLA_HDRLEN + NLA_ALIGN(length);
    return attribute;
}

#define PUT(kind, type, value) put(ATTR(kind), &(type){value}, sizeof(type))
#define NEST(kind) for (struct nlattr *n = put(ATTR(kind), "", 0); n; n->nla_len = end - (char *)n, n = NULL)

static void put_counts(void)
{
    PUT(DEV_INDEX, uint32_t, 1);
    put(ATTR(DEV_NAME), "sim0", 5);
    NEST(RES_SUMMARY) NEST(RES_SUMMARY_ENTRY) {
        put(ATTR(RES_SUMMARY_ENTRY_NAME), "qp", 3);
        PUT(RES_SUMMARY_ENTRY_CURR, uint64_t, setting("ADAPTER_QUEUE_PAIRS"));
    }
}

/* Says whether any are left. */
static int put_queue_pairs(void)
{
    uint32_t count = setting("ADAPTER_QUEUE_PAIRS"), owner = setting("ADAPTER_OWNER"), first = next;
    uint32_t psn = time(NULL) * 100 & 0xffffff;
    NEST(RES_QP) for (; next < count && next < first + PER_DATAGRAM; next++) NEST(RES_QP_ENTRY) {
        PUT(PORT_INDEX, uint32_t, 1);
        PUT(RES_LQPN, uint32_t, next + 100);
        PUT(RES_RQPN, uint32_t, next + 100);
        PUT(RES_RQ_PSN, uint32_t, psn);
        PUT(RES_SQ_PSN, uint32_t, psn);
        PUT(RES_TYPE, uint8_t, RC);
        PUT(RES_STATE, uint8_t, RTS);
        PUT(RES_PID, uint32_t, owner);
    }
    usleep(QUERY_MICROSECONDS * (next - first));
    queries += next - first;
    if (next == count)
        fprintf(stderr, "adapter: %lu queries\n", queries);
    return next < count;
}

static void put_counters(void)
{
    NEST(STAT_HWCOUNTERS) NEST(STAT_HWCOUNTER_ENTRY) {
        put(ATTR(STAT_HWCOUNTER_ENTRY_NAME), "local_ack_timeout_err", 22);
        PUT(STAT_HWCOUNTER_ENTRY_VALUE, uint64_t, 0);
    }
}

int socket(int family, int type, int protocol)
{
    if (family != AF_NETLINK || protocol != NETLINK_RDMA)
        return REAL(socket)(family, type, protocol);
    return own = REAL(socket)(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

int close(int fd)
{
    if (fd == own)
        own = -1;
    return REAL(close)(fd);
}

int connect(int fd, __CONST_SOCKADDR_ARG to, socklen_t length)
{
    return fd == own ? 0 : REAL(connect)(fd, to, length);
}

ssize_t send(int fd, const void *request, size_t length, int flags)
{
    if (fd != own)
        return REAL(send)(fd, request, length, flags);
    const struct nlmsghdr *header = request;
    command = RDMA_NL_GET_OP(header->nlmsg_type);
    is_dump = header->nlmsg_flags & NLM_F_DUMP;
    next = 0;
    return length;
}

ssize_t recv(int fd, void *buffer, size_t room, int flags)
{
    if (fd != own)
        return REAL(recv)(fd, buffer, room, flags);
    int has_more = 0;
    end = (char *)buffer + NLMSG_HDRLEN;
    if (command == RDMA_NLDEV_CMD_RES_GET)
        put_counts();
    else if (command == RDMA_NLDEV_CMD_RES_QP_GET && is_dump)
        has_more = put_queue_pairs();
    else if (command == RDMA_NLDEV_CMD_STAT_GET && !is_dump)
        put_counters();
    else if (!is_dump)
        return errno = EOPNOTSUPP, -1;
    *(struct nlmsghdr *)buffer = (struct nlmsghdr){end - (char *)buffer, NLMSG_MIN_TYPE};
    if (is_dump && !has_more) {
        *(struct nlmsghdr *)end = (struct nlmsghdr){NLMSG_HDRLEN, NLMSG_DONE};
        end += NLMSG_HDRLEN;
    }
    return end - (char *)buffer;
}
