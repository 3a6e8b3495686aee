/* Started and redirected transfers, the sender of a message, and RPC from an event loop. With TOLLFREE_TRANSPORT=fabric,
 * all of it crosses the network. */

#include <poll.h>

#include "check.h"

static int is_remote;

static void regions(void) {
    tollfree_region *region = tollfree_region_new(4096, TOLLFREE_READ_WRITE);
    tollfree_region *other = tollfree_region_new(4096, TOLLFREE_READ_WRITE);
    CHECK(!tollfree_region_export(region, own_name("first")) && !tollfree_region_export(other, own_name("other")));
    tollfree_import *import = tollfree_import_open(own_name("first")), *known = tollfree_import_open(own_name("other"));
    tollfree_region_event event;
    FAILS(tollfree_region_poll_from(region, &event), EAGAIN, "");
    FAILS(tollfree_region_wait_event(region, &event), EINVAL, "tollfree_region_watch_importers");

    char back[7] = "";
    tollfree_transfer *transfers[] = {
        tollfree_import_start_send(import, 0, "abc", 3),
        tollfree_import_start_notify(import, 3, "def", 3, 42),
        tollfree_import_start_fetch(import, 0, back, 6),
        tollfree_import_start_send(import, 4095, "too long", 8),
    };
    for (int i = 0; i < 3; i++)
        CHECK(!tollfree_transfer_wait(transfers[i]) && tollfree_transfer_done(transfers[i]) == 1);
    FAILS(tollfree_transfer_wait(transfers[3]), EINVAL, "out of bounds");
    for (int i = 0; i < 4; i++)
        OK(tollfree_transfer_free(transfers[i]));
    CHECK(!strcmp(back, "abcdef") && !tollfree_region_wait_from(region, &event));
    CHECK(event.word == 42 && event.offset == 3 && event.user == geteuid() && (is_remote || event.process == getpid()));

    size_t offset, length;
    GIVES_NULL(tollfree_region_redirect(region, SIZE_MAX, 2, other, 0), EINVAL, "out of bounds");
    OK(tollfree_import_send(import, 100, "early ", 6));
    tollfree_redirection *redirection = tollfree_region_redirect(region, 100, 50, other, 1000);
    CHECK(redirection && !tollfree_import_send(import, 106, "late", 4));
    CHECK(!tollfree_redirection_finish(redirection, &offset, &length) && offset == 106 && length == 4);
    CHECK(!tollfree_redirection_gather(redirection, 100, 10) && !tollfree_redirection_free(redirection));
    CHECK(!strcmp((char *)tollfree_region_data(other) + 1000, "early late"));
    CHECK(!strcmp((char *)tollfree_region_data(region) + 100, "early "));
    CHECK(!tollfree_import_free(import) && !tollfree_import_free(known));
    CHECK(!tollfree_region_free(region) && !tollfree_region_free(other));
}

static void await(int fd) {
    CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) == 1);
}

static void note_departure(const tollfree_peer *client, int error, void *gone) {
    CHECK(error == 0);
    *(uint64_t *)gone = client->id;
}

static void calls(void) {
    uint64_t gone = 0;
    tollfree_rpc_server *server = tollfree_rpc_bind(own_name("loop"), NULL, NULL);
    OK(tollfree_rpc_watch_clients(server, note_departure, &gone));
    FAILS(tollfree_rpc_watch_clients(server, note_departure, &gone), EBUSY, "already");
    tollfree_rpc_client *client = tollfree_rpc_connect(own_name("loop"));
    int server_fd = tollfree_rpc_server_fd(server), client_fd = tollfree_rpc_client_fd(client);
    tollfree_rpc_pending *pending = tollfree_rpc_try_start(client, "ping", 4);
    CHECK(tollfree_rpc_pending_done(pending) == 0);

    const void *bytes, *again;
    size_t length;
    tollfree_peer sender;
    tollfree_rpc_request *request;
    while (!(request = tollfree_rpc_poll(server, &bytes, &length)))
        CHECK(errno == EAGAIN), await(server_fd);
    CHECK(tollfree_rpc_bytes(request, &again) == 4 && again == bytes && !tollfree_rpc_sender(request, &sender));
    CHECK(sender.user == geteuid() && sender.is_remote == is_remote && (is_remote || sender.process == getpid()));
    OK(tollfree_rpc_fail(request, "not today"));
    while (!tollfree_rpc_pending_done(pending))
        await(client_fd), OK(tollfree_rpc_client_poll(client));
    void *reply;
    FAILS(tollfree_rpc_pending_wait(pending, &reply), EREMOTEIO, "not today");
    CHECK(!tollfree_rpc_pending_free(pending) && !tollfree_rpc_client_free(client));
    while (!tollfree_rpc_poll(server, &bytes, &length) && !gone)
        await(server_fd);
    CHECK(gone == sender.id && sender.node == -1 && !tollfree_rpc_server_free(server));
}

int main(void) {
    is_remote = getenv("TOLLFREE_TRANSPORT") != NULL;
    regions();
    calls();
}
