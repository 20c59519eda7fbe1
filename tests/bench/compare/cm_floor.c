/* The least that a connection costs on rdma_cm: connect, echo 8 bytes, close, one at a time.
 * The close is weft's: the client asks, the server answers, the client confirms, and both disconnect.
 * Every connection shares one domain, completion queue and buffer, and nobody waits for a
 * disconnect's answer. A tenth of COUNT comes first and is not timed, as in `weftctl bench`.
 *
 *   cm_floor server|client IPV4 PORT COUNT
 */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TIMEOUT_MS = 5000, CLIENT_SENDS = 3, SERVER_SENDS = 2, LAST_SEND = 1 };

static struct rdma_event_channel *channel;
static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_mr *memory;
static uint64_t word;

static void require(bool holds, const char *what)
{
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static void release(struct rdma_cm_id *id)
{
    rdma_disconnect(id);
    rdma_destroy_qp(id);
    rdma_destroy_id(id);
}

static struct rdma_cm_id *await_event(enum rdma_cm_event_type wanted)
{
    for (;;) {
        struct rdma_cm_event *event;
        require(!rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
        struct rdma_cm_id *id = event->id;
        enum rdma_cm_event_type kind = event->event;
        rdma_ack_cm_event(event);
        if (kind == wanted)
            return id;
        require(kind == RDMA_CM_EVENT_ESTABLISHED, rdma_event_str(kind));
    }
}

static void make_queue_pair(struct rdma_cm_id *id, int sends, int receives)
{
    if (!domain) {
        require((domain = ibv_alloc_pd(id->verbs)), "ibv_alloc_pd");
        require((completions = ibv_create_cq(id->verbs, 64, NULL, NULL, 0)), "ibv_create_cq");
        require((memory = ibv_reg_mr(domain, &word, sizeof word, IBV_ACCESS_LOCAL_WRITE)), "ibv_reg_mr");
    }
    struct ibv_qp_init_attr attributes = {
        .send_cq = completions, .recv_cq = completions, .cap = {sends, receives, 1, 1}, .qp_type = IBV_QPT_RC};
    require(!rdma_create_qp(id, domain, &attributes), "rdma_create_qp");
    struct ibv_sge element = {(uintptr_t)&word, sizeof word, memory->lkey};
    struct ibv_recv_wr request = {.sg_list = &element, .num_sge = 1}, *refused;
    while (receives--)
        require(!ibv_post_recv(id->qp, &request, &refused), "ibv_post_recv");
}

static void send_word(struct rdma_cm_id *id, bool is_last)
{
    struct ibv_sge element = {(uintptr_t)&word, sizeof word, memory->lkey};
    struct ibv_send_wr request = {.sg_list = &element, .num_sge = 1, .opcode = IBV_WR_SEND}, *refused;
    if (is_last) {
        request.wr_id = LAST_SEND;
        request.send_flags = IBV_SEND_SIGNALED;
    }
    require(!ibv_post_send(id->qp, &request, &refused), "ibv_post_send");
}

/* Any other completion is an earlier connection's flushed send. */
static void await_word(void)
{
    struct ibv_wc done;
    while (ibv_poll_cq(completions, 1, &done) < 1 || done.status != IBV_WC_SUCCESS)
        sched_yield();
}

static void await_last_send(void)
{
    struct ibv_wc done;
    while (ibv_poll_cq(completions, 1, &done) < 1 || done.wr_id != LAST_SEND)
        sched_yield();
}

static void serve(struct sockaddr *address, struct rdma_conn_param *terms)
{
    struct rdma_cm_id *listener;
    require(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
    require(!rdma_bind_addr(listener, address) && !rdma_listen(listener, 0), "rdma_listen");
    fputs("listening\n", stderr);
    for (;;) {
        struct rdma_cm_id *id = await_event(RDMA_CM_EVENT_CONNECT_REQUEST);
        make_queue_pair(id, SERVER_SENDS, CLIENT_SENDS);
        require(!rdma_accept(id, terms), "rdma_accept");
        for (int i = 0; i < SERVER_SENDS; i++) {
            await_word();
            send_word(id, false);
        }
        await_word();
        release(id);
    }
}

static void cycle(struct sockaddr *address, struct rdma_conn_param *terms)
{
    struct rdma_cm_id *id;
    require(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
    require(!rdma_resolve_addr(id, NULL, address, TIMEOUT_MS), "rdma_resolve_addr");
    await_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    require(!rdma_resolve_route(id, TIMEOUT_MS), "rdma_resolve_route");
    await_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    make_queue_pair(id, CLIENT_SENDS, SERVER_SENDS);
    require(!rdma_connect(id, terms), "rdma_connect");
    await_event(RDMA_CM_EVENT_ESTABLISHED);
    for (int i = 0; i < SERVER_SENDS; i++) {
        send_word(id, false);
        await_word();
    }
    send_word(id, true);
    await_last_send();
    release(id);
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: %s server|client IPV4 PORT COUNT\n", argv[0]);
        return 2;
    }
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[3])), {inet_addr(argv[2])}};
    struct rdma_conn_param terms = {.retry_count = 7, .rnr_retry_count = 7};
    require((channel = rdma_create_event_channel()), "rdma_create_event_channel");
    if (!strcmp(argv[1], "server"))
        serve((struct sockaddr *)&address, &terms);

    int count = atoi(argv[4]);
    struct timespec start, end;
    for (int i = -count / 10; i < count; i++) {
        if (i == 0)
            clock_gettime(CLOCK_MONOTONIC, &start);
        cycle((struct sockaddr *)&address, &terms);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    printf("%.0f us each\n", seconds / count * 1e6);
    return 0;
}
