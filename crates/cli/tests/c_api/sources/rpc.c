/* Many calls through one client, the longest and shortest messages, failures, and the server's rule. */

#include "check.h"

enum { CALLERS = 50 };

static tollfree_rpc_client *client;
static char message[TOLLFREE_RPC_MAX];

static int refuse(uid_t user, pid_t process, void *arg) {
    (void)user, (void)process, (void)arg;
    return 0;
}

static void *echo(void *server) {
    const void *bytes;
    size_t length;
    for (tollfree_rpc_request *request; (request = tollfree_rpc_receive(server, &bytes, &length));) {
        if (length == 4 && !memcmp(bytes, "fail", 4))
            OK(tollfree_rpc_fail(request, "100% no (os error 2)"));
        else
            OK(tollfree_rpc_reply(request, bytes, length));
    }
    CHECK(errno == ECANCELED);
    return NULL;
}

static void *call(void *size) {
    void *reply;
    ssize_t length = (ssize_t)size;
    CHECK(tollfree_rpc_call(client, message, length, &reply) == length);
    CHECK(!memcmp(reply, message, length) && ((char *)reply)[length] == 0);
    free(reply);
    return NULL;
}

static void first(size_t index, void *reply) {
    (void)index;
    tollfree_rpc_server *server = tollfree_rpc_bind(own_name("shut"), refuse, NULL);
    GIVES_NULL(tollfree_rpc_connect(own_name("shut")), EACCES, "");
    OK(tollfree_rpc_server_free(server));

    server = tollfree_rpc_bind(own_name("echo"), NULL, NULL);
    client = tollfree_rpc_connect(own_name("echo"));
    tollfree_fiber *serving = tollfree_spawn(echo, server), *callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        callers[i] = tollfree_spawn(call, (void *)(i * sizeof message / (CALLERS - 1)));
    for (size_t i = 0; i < CALLERS; i++)
        OK(tollfree_join(callers[i], NULL));
    FAILS(tollfree_rpc_call(client, "fail", 4, &reply), EREMOTEIO, "100% no (os error 2)");

    OK(tollfree_cancel(serving));
    OK(tollfree_join(serving, NULL));
    OK(tollfree_rpc_server_free(server));
    FAILS(tollfree_rpc_call(client, "x", 1, &reply), EPIPE, "closed");
    OK(tollfree_rpc_client_free(client));
}

int main(void) {
    for (size_t i = 0; i < sizeof message; i++)
        message[i] = (char)(i % 251);
    on_fiber(first);
}
