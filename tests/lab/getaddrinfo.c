/* Prints the route that librdmacm's rdma_getaddrinfo gives for each address on standard input. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(void)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *found;
    char address[64], gid[INET6_ADDRSTRLEN];

    while (scanf("%63s", address) == 1) {
        if (rdma_getaddrinfo(address, "7471", &hints, &found)) {
            perror("rdma_getaddrinfo");
            return 1;
        }
        if (found->ai_route_len) {
            struct ibv_path_record *path = &((struct ibv_path_data *)found->ai_route)->path;
            printf("LID %u, GID %s\n", ntohs(path->dlid), inet_ntop(AF_INET6, &path->dgid, gid, sizeof gid));
        } else {
            puts("no route");
        }
        fflush(stdout);
        rdma_freeaddrinfo(found);
    }
    return 0;
}
