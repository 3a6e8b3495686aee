/* Says what the process has allocated and how many threads it has, before any call to the library. */

#include <malloc.h>
#include <stdio.h>
#include <sys/stat.h>

int main(void) {
    struct mallinfo2 heap = mallinfo2();
    struct stat tasks;
    if (stat("/proc/self/task", &tasks))
        return 1;
    printf("%zu bytes, %d thread\n", heap.arena + heap.hblkhd, (int)tasks.st_nlink - 2);
}
