// Round trips by native AIO, whose reads and writes no wrapper sees: unseen [plain|mixed] PORT.
// With `plain` it uses read and write instead, and with `mixed` it does so after the first round trip.
#include <arpa/inet.h>
#include <linux/aio_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sockaddr_in server = {AF_INET, htons(atoi(argv[argc - 1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int sock = socket(AF_INET, SOCK_STREAM, 0);
    aio_context_t context = 0;
    if (connect(sock, (struct sockaddr *)&server, sizeof server) || syscall(SYS_io_setup, 1, &context)) return 1;
    for (long count = 0;; count++) {
        char byte = 'x', turn = count % 2;
        if (argc > 2 && (argv[1][0] == 'p' || count >= 2)) {
            if ((turn ? read(sock, &byte, 1) : write(sock, &byte, 1)) != 1) return 1;
            continue;
        }
        struct iocb call = {.aio_fildes = sock, .aio_buf = (unsigned long)&byte, .aio_nbytes = 1}, *calls = &call;
        struct io_event done;
        call.aio_lio_opcode = turn ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE;
        if (syscall(SYS_io_submit, context, 1, &calls) != 1) return 1;
        if (syscall(SYS_io_getevents, context, 1, 1, &done, NULL) != 1 || done.res != 1) return 1;
        usleep(100);
    }
}
