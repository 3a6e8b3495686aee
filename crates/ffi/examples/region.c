/* One process exports a region, and another writes straight into it.
 *
 *     region receive NAME &
 *     region send NAME TEXT
 */

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include <tollfree.h>

enum { SIZE = 4096 };

static int receive(const char *name) {
    tollfree_region *region = tollfree_region_new(SIZE, TOLLFREE_READ_WRITE);
    if (!region || tollfree_region_export(region, name) < 0)
        return -1;
    puts("exported");
    fflush(stdout);

    char text[SIZE];
    size_t offset, length;
    uint64_t word;
    while (tollfree_region_wait(region, &offset, &length, &word) < 0)
        if (errno != ECONNRESET && errno != EPROTO) /* These mean only that one importer is lost. */
            return -1;
    if (tollfree_region_read(region, offset, text, length) < 0)
        return -1;
    printf("\"%.*s\" at offset %zu, with the word %" PRIu64 "\n", (int)length, text, offset, word);
    return tollfree_region_free(region);
}

static int send_text(const char *address, const char *text) {
    tollfree_import *imported = tollfree_import_open(address);
    if (!imported || tollfree_import_notify(imported, 100, text, strlen(text), 7) < 0)
        return -1;
    return tollfree_import_free(imported);
}

int main(int argc, char **argv) {
    int receives = argc == 3 && !strcmp(argv[1], "receive"), sends = argc == 4 && !strcmp(argv[1], "send");
    if (!receives && !sends) {
        fputs("usage: region receive NAME | region send NAME TEXT\n", stderr);
        return 2;
    }
    if ((receives ? receive(argv[2]) : send_text(argv[2], argv[3])) < 0) {
        fprintf(stderr, "region: %s\n", tollfree_error());
        return 1;
    }
}
