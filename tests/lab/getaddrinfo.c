/* Prints the route that librdmacm's rdma_getaddrinfo gives for an address. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *found;
    char gid[INET6_ADDRSTRLEN];

    if (argc != 2 || rdma_getaddrinfo(argv[1], "7471", &hints, &found)) {
        perror("rdma_getaddrinfo");
        return 1;
    }
    if (found->ai_route_len) {
        struct ibv_path_record *path = &((struct ibv_path_data *)found->ai_route)->path;
        printf("LID %u, GID %s\n", ntohs(path->dlid), inet_ntop(AF_INET6, &path->dgid, gid, sizeof gid));
    } else {
        puts("no route");
    }
    rdma_freeaddrinfo(found);
    return 0;
}
