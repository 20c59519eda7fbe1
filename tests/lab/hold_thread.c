// Stops one thread of a process, prints a line, and lets the thread go when standard input ends.
//
//   hold_thread THREAD_ID

#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    pid_t thread = atoi(argv[1]);
    if (ptrace(PTRACE_SEIZE, thread, NULL, NULL) || ptrace(PTRACE_INTERRUPT, thread, NULL, NULL) ||
        waitpid(thread, NULL, __WALL) < 0) {
        perror("hold_thread");
        return 1;
    }
    puts("held");
    fflush(stdout);
    while (getchar() != EOF)
        ;
    return 0;
}
