// A preload that tells whoever reads the FIFO $HEAP_FIFO how many bytes its process has allocated and
// not freed. Unlike resident memory, that leaves out what the allocator keeps for later.

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *answer(void *fifo) {
    for (int reader; (reader = open(fifo, O_WRONLY | O_CLOEXEC)) >= 0; close(reader)) {
        struct mallinfo2 heap = mallinfo2();
        dprintf(reader, "%zu\n", heap.uordblks + heap.hblkhd);
    }
    return NULL;
}

__attribute__((constructor)) static void start(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (getenv("HEAP_FIFO"))
        pthread_create(&thread, NULL, answer, getenv("HEAP_FIFO"));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
