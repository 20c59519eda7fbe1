/* Clients of ibacm's socket, which ask for paths by LID and check each answer.
 *
 *   acm_client SOCKET CLIENTS WINDOW REQUESTS FIRST_LID LIDS
 *
 * The clients join one by one, each with a request for LID 1, until one is not served. If all are,
 * they share REQUESTS timed requests, which go round the LIDS, and each keeps WINDOW under way.
 */
#include <arpa/inet.h>
#include <infiniband/acm.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { PATIENCE_SECONDS = 5, EVENTS = 64 };

struct message {
    struct acm_hdr header;
    struct acm_ep_addr_data entry;
};

static void require(bool holds, const char *failure)
{
    if (!holds) {
        fprintf(stderr, "acm_client: %s\n", failure);
        exit(1);
    }
}

static bool ask(int client, int lid)
{
    struct message request = {
        .header = {.version = ACM_VERSION, .opcode = ACM_OP_RESOLVE, .length = sizeof request, .tid = lid},
        .entry = {.type = ACM_EP_INFO_PATH, .info.path = {.dlid = htons(lid), .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1}},
    };
    return send(client, &request, sizeof request, MSG_NOSIGNAL) == sizeof request;
}

/* A failure is a bare header, so it is a short read, or puts its status where this looks. */
static bool gets_path(int client)
{
    struct message reply;
    return recv(client, &reply, sizeof reply, MSG_WAITALL) == sizeof reply && reply.header.status == ACM_STATUS_SUCCESS &&
           ntohs(reply.entry.info.path.dlid) == reply.header.tid && reply.entry.info.path.mtu != 0;
}

/* Gives a client that has been served, or -1. */
static int join(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    int client = socket(AF_UNIX, SOCK_STREAM, 0);
    require(client >= 0, "no descriptor is left: raise `ulimit -Hn`");
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    bool connected = connect(client, (struct sockaddr *)&address, sizeof address) == 0;
    return connected && ask(client, 1) && gets_path(client) ? client : -1;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    require(argc == 7, "give SOCKET CLIENTS WINDOW REQUESTS FIRST_LID LIDS");
    int count = atoi(argv[2]), window = atoi(argv[3]), requests = atoi(argv[4]);
    int first_lid = atoi(argv[5]), lids = atoi(argv[6]);
    require(count > 0 && window > 0 && lids > 0, "CLIENTS, WINDOW and LIDS start at 1");
    int *clients = calloc(count, sizeof *clients), poller = epoll_create1(0), joined = 0;
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);

    while (joined < count && (clients[joined] = join(argv[1])) >= 0)
        joined++;
    printf("%d clients served\n", joined);
    if (joined < count)
        return 0;
    for (int i = 0; i < count; i++)
        epoll_ctl(poller, EPOLL_CTL_ADD, clients[i], &(struct epoll_event){EPOLLIN, {.fd = clients[i]}});

    double start = now();
    int asked = 0, answered = 0;
    for (; asked < requests && asked < count * window; asked++)
        require(ask(clients[asked / window], first_lid + asked % lids), "a request was not taken");
    while (answered < requests) {
        /* A lone client blocks in its read, as librdmacm does. */
        struct epoll_event ready[EVENTS];
        ready[0].data.fd = clients[0];
        int found = count == 1 ? 1 : epoll_wait(poller, ready, EVENTS, PATIENCE_SECONDS * 1000);
        require(found > 0, "the server is silent");
        for (int i = 0; i < found; i++, answered++) {
            require(gets_path(ready[i].data.fd), "an answer was not the path that was asked for");
            if (asked < requests)
                require(ask(ready[i].data.fd, first_lid + asked++ % lids), "a request was not taken");
        }
    }
    printf("%.0f per second\n", requests / (now() - start));
    return 0;
}
