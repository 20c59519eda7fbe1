/* A ping-pong of 1 MiB over loopback with no protocol at all: what the kernel alone costs.
 *
 *   udp_floor DATAGRAM ROUND_TRIPS
 *
 * Each end has a core, polls, and sends and receives in the largest batches that it can. It prints
 * the mean of half a round trip, and dies at the alarm if a datagram is lost.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 1 << 20, LONGEST_SEND = 65000, BATCH = 16, PATIENCE_SECONDS = 10 };

static char message[MESSAGE], incoming[BATCH][1 << 16];

static void require(bool holds, const char *what)
{
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static int open_socket(struct sockaddr_in *address, int datagram)
{
    int udp = socket(AF_INET, SOCK_DGRAM, 0), room = 4 * MESSAGE;
    socklen_t length = sizeof *address;
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    require(bind(udp, (void *)address, length) == 0 && getsockname(udp, (void *)address, &length) == 0, "bind");
    require(setsockopt(udp, SOL_UDP, UDP_SEGMENT, &datagram, sizeof datagram) == 0, "UDP_SEGMENT");
    if (setsockopt(udp, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) != 0)
        require(setsockopt(udp, SOL_SOCKET, SO_RCVBUF, &room, sizeof room) == 0, "SO_RCVBUF");
    return udp;
}

static void send_message(int udp, int datagram)
{
    for (int sent = 0, most = LONGEST_SEND / datagram * datagram; sent < MESSAGE; sent += most)
        require(send(udp, message + sent, MESSAGE - sent < most ? MESSAGE - sent : most, 0) > 0, "send");
}

static void receive_message(int udp)
{
    struct iovec buffers[BATCH];
    struct mmsghdr headers[BATCH];
    for (int index = 0; index < BATCH; index++) {
        buffers[index] = (struct iovec){incoming[index], sizeof incoming[index]};
        headers[index].msg_hdr = (struct msghdr){.msg_iov = &buffers[index], .msg_iovlen = 1};
    }
    for (int received = 0; received < MESSAGE;)
        for (int count = recvmmsg(udp, headers, BATCH, MSG_DONTWAIT, NULL); count > 0; count--)
            received += headers[count - 1].msg_len;
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage: udp_floor DATAGRAM ROUND_TRIPS");
    int datagram = atoi(argv[1]), round_trips = atoi(argv[2]);
    struct sockaddr_in addresses[2];
    int sockets[] = {open_socket(&addresses[0], datagram), open_socket(&addresses[1], datagram)};
    pid_t child = fork();
    require(child >= 0, "fork");
    int end = child != 0, udp = sockets[end];
    alarm(PATIENCE_SECONDS);
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(end, &core);
    require(sched_setaffinity(0, sizeof core, &core) == 0, "sched_setaffinity");
    require(connect(udp, (void *)&addresses[!end], sizeof *addresses) == 0, "connect");

    struct timespec start, stop;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int half = 1; half <= 2 * round_trips; half++)
        half % 2 == end ? send_message(udp, datagram) : receive_message(udp);
    clock_gettime(CLOCK_MONOTONIC, &stop);
    double elapsed_us = (stop.tv_sec - start.tv_sec) * 1e6 + (stop.tv_nsec - start.tv_nsec) / 1e3;
    if (end)
        printf("%.1f us\n", elapsed_us / round_trips / 2);
}
