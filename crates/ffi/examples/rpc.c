/* A server that turns text into capitals, and its client.
 *
 *     rpc serve NAME &
 *     rpc call NAME TEXT
 */

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tollfree.h>

static int serve(const char *name) {
    tollfree_rpc_server *server = tollfree_rpc_bind(name, NULL, NULL);
    if (!server)
        return -1;
    puts("serving");
    fflush(stdout);

    const void *bytes;
    size_t length;
    for (tollfree_rpc_request *request; (request = tollfree_rpc_receive(server, &bytes, &length));) {
        static char capitals[TOLLFREE_RPC_MAX];
        for (size_t i = 0; i < length; i++)
            capitals[i] = (char)toupper(((const unsigned char *)bytes)[i]);
        /* An answer fails only if its client has gone, which is no reason to stop. */
        if (length > 0)
            tollfree_rpc_reply(request, capitals, length);
        else
            tollfree_rpc_fail(request, "there is no text");
    }
    return -1;
}

static int call(const char *address, const char *text) {
    void *reply;
    tollfree_rpc_client *client = tollfree_rpc_connect(address);
    if (!client || tollfree_rpc_call(client, text, strlen(text), &reply) < 0)
        return -1;
    puts(reply);
    free(reply);
    return tollfree_rpc_client_free(client);
}

int main(int argc, char **argv) {
    int serves = argc == 3 && !strcmp(argv[1], "serve"), calls = argc == 4 && !strcmp(argv[1], "call");
    if (!serves && !calls) {
        fputs("usage: rpc serve NAME | rpc call NAME TEXT\n", stderr);
        return 2;
    }
    if ((serves ? serve(argv[2]) : call(argv[2], argv[3])) < 0) {
        fprintf(stderr, "rpc: %s\n", tollfree_error());
        return 1;
    }
}
