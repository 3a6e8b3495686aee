/* Takes GS for itself, with bytes unread on a promoted pair and a handler installed. It prints those bytes. */
#include <err.h>
#include <signal.h>
#include <stdio.h>

#include "busy.h"

enum { ARCH_SET_GS = 0x1001 };

static volatile int handled;

static void handle(int number)
{
    handled++;
}

int main(void)
{
    int pair[2];
    char bytes[8] = "";
    struct sigaction action;
    signal(SIGUSR1, handle);
    if (!make_busy(pair) || write(pair[0], "unread", 6) != 6 || syscall(SYS_arch_prctl, ARCH_SET_GS, 4096))
        errx(1, "not promoted");
    if (raise(SIGUSR1) || !handled || sigaction(SIGUSR1, NULL, &action) || action.sa_handler != handle)
        errx(1, "the handler is lost");
    return read(pair[1], bytes, 7) < 0 || puts(bytes) < 0;
}
