/* With PLUGIN defined, a library that writes by an instruction of its own. With CRAMPED too, no jump fits there.
 *
 * Otherwise `plugin LIBRARY` promotes a pair, and only then opens the library, again and again. It prints who carries
 * the pair's bytes in the end. */
#ifdef PLUGIN
asm(".globl raw_write; .type raw_write, @function; raw_write: mov %rdi, %rdi; mov %rsi, %rsi; mov $1, %eax\n"
#ifdef CRAMPED
    "test %edx, %edx; js 2f; jnz 1f; xor %eax, %eax\n"
#endif
    "1: syscall; 2: ret; .byte 0xf4, 0xf4, 0xf4, 0xf4");
#else
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "busy.h"

int main(int count, char **words)
{
    int pair[2];
    if (!make_busy(pair))
        errx(1, "not promoted");
    for (int round = 0; round < 300; round++) {
        char bytes[4] = "";
        if (write(pair[0], "A", 1) != 1)
            err(1, "write");
        void *library = dlopen(words[1], RTLD_NOW);
        long (*raw_write)(long, const char *, long) = dlsym(library, "raw_write");
        if (raw_write(pair[0], "B", 1) != 1 || write(pair[0], "C", 1) != 1 || dlclose(library))
            err(1, "round %d", round);
        if (recv(pair[1], bytes, 3, MSG_WAITALL) != 3 || strcmp(bytes, "ABC"))
            errx(1, "round %d brought %s", round, bytes);
    }
    puts(takes_ring(pair) ? "ring" : "kernel");
}
#endif
