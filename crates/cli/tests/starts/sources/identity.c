/* identity [ARG]... prints what a program can learn of its own start, and then "ring" or "kernel". Its first argument
 * may be "exit" for status 7, "die" for SIGUSR1, or "pid" to print that too. */
#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/wait.h>

#include "busy.h"

static void print_status(void)
{
    const char *labels[] = {"Name", "TracerPid", "Uid", "Gid", "Threads", "Sig", "ShdPnd", "Cap", "NoNewPrivs"};
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        for (size_t index = 0; index < sizeof labels / sizeof *labels; index++)
            if (!strncmp(line, labels[index], strlen(labels[index])) && strncmp(line, "SigQ", 4))
                fputs(line, stdout);
    fclose(status);
}

int main(int count, char **words)
{
    char path[4096] = "";
    int pair[2];
    printf("%s %s\n", readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? path : "?", (char *)getauxval(AT_EXECFN));
    for (int index = 0; index < count; index++)
        printf("[%s]\n", words[index]);
    print_status();
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder));)
        printf("%s ", entry->d_name);
    closedir(folder);
    printf("\nchildren: %s\n", waitpid(-1, NULL, __WALL | WNOHANG) < 0 && errno == ECHILD ? "none" : "some");
    const char *order = count > 1 ? words[1] : "";
    if (!strcmp(order, "pid"))
        printf("pid %d\n", getpid());
    puts(getenv("TOLLFREE_LIBRARY") && make_busy(pair) ? "ring" : "kernel");
    fflush(stdout);
    return !strcmp(order, "die") ? raise(SIGUSR1) : !strcmp(order, "exit") ? 7 : 0;
}
