/* Connection rate of a UCX listener: connect, exchange one 8-byte message each way, close.
 * A tenth of COUNT comes first and is not timed, as in `weftctl bench`.
 *
 *   cc -O2 ucx_connect.c -o ucx_connect -lucp -lucs        (Debian's libucx-dev)
 *   ucx_connect server IPV4 PORT COUNT
 *   ucx_connect client IPV4 PORT COUNT
 *
 * Over sockets: UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_SOCKADDR_TLS_PRIORITY=tcp
 * Over verbs:   UCX_TLS=rc_verbs UCX_SOCKADDR_TLS_PRIORITY=rdmacm
 */
#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_conn_request_h request;
static int peer_left;

static void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(1);
    }
}

/* Yielding lets UCX's event thread run where cores are few; spinning costs it 8 ms a connection. */
static void progress(void)
{
    if (!ucp_worker_progress(worker))
        sched_yield();
}

static ucs_status_t finish(ucs_status_ptr_t operation)
{
    if (!UCS_PTR_IS_PTR(operation))
        return UCS_PTR_STATUS(operation);
    ucs_status_t status;
    while ((status = ucp_request_check_status(operation)) == UCS_INPROGRESS)
        progress();
    ucp_request_free(operation);
    return status;
}

static void on_request(ucp_conn_request_h incoming, void *arg) { request = incoming; }
static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status) { peer_left = 1; }

static void exchange(ucp_ep_params_t params, int is_server)
{
    ucp_request_param_t plain = {0};
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    uint64_t word = 1;
    size_t length;
    ucp_ep_h ep;

    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_error;
    peer_left = 0;
    check(ucp_ep_create(worker, &params, &ep), "endpoint");
    if (!is_server)
        check(finish(ucp_stream_send_nbx(ep, &word, sizeof word, &plain)), "send");
    check(finish(ucp_stream_recv_nbx(ep, &word, sizeof word, &length, &whole)), "receive");
    if (is_server) {
        check(finish(ucp_stream_send_nbx(ep, &word, sizeof word, &plain)), "reply");
        while (!peer_left)
            progress();
    }
    finish(ucp_ep_close_nbx(ep, &plain));
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: %s server|client IPV4 PORT COUNT\n", argv[0]);
        return 2;
    }
    int is_server = !strcmp(argv[1], "server"), count = atoi(argv[4]), warm_up = count / 10;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[3])), {inet_addr(argv[2])}};
    ucs_sock_addr_t sockaddr = {(struct sockaddr *)&address, sizeof address};
    ucp_context_h context;
    check(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_STREAM}, NULL, &context), "init");
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "worker");

    if (is_server) {
        ucp_listener_h listener;
        ucp_listener_params_t params = {
            .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
            .sockaddr = sockaddr, .conn_handler.cb = on_request};
        check(ucp_listener_create(worker, &params, &listener), "listen");
        fputs("listening\n", stderr);
        for (int i = -warm_up; i < count; i++) {
            while (!request)
                progress();
            ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
            request = NULL;
            exchange(accept, 1);
        }
        return 0;
    }

    ucp_ep_params_t dial = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                            .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = sockaddr};
    for (int i = 0; i < warm_up; i++)
        exchange(dial, 0);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < count; i++)
        exchange(dial, 0);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    printf("%d connections, %.0f per second, %.0f us each\n", count, count / seconds, seconds / count * 1e6);
    return 0;
}
