// A preload that offers the devices of the made-up sysfs in $MADE_UP_SYSFS. They can be opened and
// described, and nothing can be made on them. Each opening adds a line to the file `opened` there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_get_device_list
#undef ibv_query_port

struct opened {
    struct ibv_context context;
    struct ibv_device device;
};

static const char *root(void) { return getenv("MADE_UP_SYSFS"); }

// Leaves `line` empty if the file cannot be read.
static void first_line(const char *path, char line[static IBV_SYSFS_NAME_MAX]) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, IBV_SYSFS_NAME_MAX, file)) line[0] = 0;
    line[strcspn(line, "\n")] = 0;
    if (file) fclose(file);
}

static int port_has(struct ibv_context *context, int port, const char *file, const char *word) {
    char path[4096], line[IBV_SYSFS_NAME_MAX];
    snprintf(path, sizeof path, "%s/class/infiniband/%s/ports/%d/%s", root(), context->device->name,
             port, file);
    first_line(path, line);
    return strstr(line, word) != NULL;
}

// As in libibverbs, a device is offered if it has an entry in `infiniband_verbs`. A file `hidden`
// beside that entry's `ibdev` stands for a device that a container has not been given.
struct ibv_device **ibv_get_device_list(int *count) {
    char path[4096];
    glob_t nodes = {0};
    snprintf(path, sizeof path, "%s/class/infiniband_verbs/uverbs*", root());
    glob(path, 0, NULL, &nodes);
    struct ibv_device **list = calloc(nodes.gl_pathc + 1, sizeof *list);
    int listed = 0;
    for (size_t at = 0; at < nodes.gl_pathc; at++) {
        snprintf(path, sizeof path, "%s/hidden", nodes.gl_pathv[at]);
        if (access(path, F_OK) == 0) continue;
        snprintf(path, sizeof path, "%s/ibdev", nodes.gl_pathv[at]);
        list[listed] = calloc(1, sizeof **list);
        first_line(path, list[listed++]->name);
    }
    globfree(&nodes);
    if (count) *count = listed;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    for (struct ibv_device **device = list; *device; device++) free(*device);
    free(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    char path[4096];
    snprintf(path, sizeof path, "%s/opened", root());
    FILE *log = fopen(path, "ae");
    if (!log) return NULL;
    fprintf(log, "%s\n", device->name);
    fclose(log);

    struct opened *opened = calloc(1, sizeof *opened);
    opened->device = *device;
    opened->context.device = &opened->device;
    opened->context.async_fd = eventfd(0, EFD_CLOEXEC);
    return &opened->context;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
    *attributes = (struct ibv_device_attr){0};
    while (port_has(context, attributes->phys_port_cnt + 1, "state", ":"))
        attributes->phys_port_cnt++;
    return 0;
}

// A file `active_mtu` in the port's folder, which the kernel does not have, can say 1024.
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *attributes = (struct ibv_port_attr *)out;
    int is_active = port_has(context, port, "state", "ACTIVE");
    attributes->state = is_active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    attributes->max_mtu = IBV_MTU_4096;
    attributes->active_mtu =
        port_has(context, port, "active_mtu", "1024") ? IBV_MTU_1024 : IBV_MTU_4096;
    if (port_has(context, port, "link_layer", "InfiniBand"))
        attributes->link_layer = IBV_LINK_LAYER_INFINIBAND;
    if (port_has(context, port, "link_layer", "Ethernet"))
        attributes->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    errno = EAGAIN;
    return -1;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t most, uint32_t flags, size_t size) {
    return -EIO;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    errno = EOPNOTSUPP;
    return NULL;
}

// The doctor opens rdma_cm's file to see that it can.
int open64(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);
    int (*next)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    return next(strcmp(path, "/dev/infiniband/rdma_cm") == 0 ? "/dev/null" : path, flags, mode);
}
