/* Reliable-datagram endpoints. This asks for nothing that fi_efa(7) does not promise: it needs no order of any kind, no
 * wait object, no inject and no particular kind of address. */

#include "shim.h"

#include <netinet/in.h>

#include <rdma/fi_tagged.h>

/* Providers size their pools by this, and there is an endpoint for each peer. */
#define DEPTH 256

/* An endpoint that serves one peer. Nothing but closing it makes a provider let go of a transfer to a dead one. */
struct port {
    struct fid_ep *endpoint;
    struct fid_av *peers;
    struct fid_cq *completions;
    struct fid_eq *events;
    fi_addr_t peer;
};

static int has_ip_addresses(const struct fi_info *info)
{
    return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN || info->addr_format == FI_SOCKADDR_IN6;
}

static int find(const char *provider, enum fi_ep_type type, const char *host, int is_local, struct fi_info **found)
{
    struct fi_info *hints = tollfree_shim_hints(provider, type);
    if (!hints)
        return -FI_ENOMEM;
    if (type == FI_EP_RDM) {
        hints->caps = FI_TAGGED | FI_RMA;
        hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
        hints->tx_attr->size = hints->rx_attr->size = DEPTH;
    }
    /* For a caller of an earlier version, efa does reads and writes in software. */
    uint32_t version = LIBRARY.version() >= FI_VERSION(1, 18) ? FI_VERSION(1, 18) : API;
    int result = LIBRARY.getinfo(version, host, NULL, host ? FI_NUMERICHOST | (is_local ? FI_SOURCE : 0) : 0,
        hints, found);
    LIBRARY.freeinfo(hints);
    return result;
}

static int furnish(struct domain *d, const char *provider, const char *host, int is_local)
{
    struct fi_info *connected;
    if (find(provider, FI_EP_MSG, host, is_local, &connected) == 0) {
        LIBRARY.freeinfo(connected);
        return -HAS_CONNECTIONS;
    }
    /* A provider with addresses of its own can make nothing of a host's. Any other must not pick an interface itself. */
    TRY(find(provider, FI_EP_RDM, NULL, 0, &d->info));
    if (has_ip_addresses(d->info)) {
        LIBRARY.freeinfo(d->info);
        d->info = NULL;
        TRY(find(provider, FI_EP_RDM, host, is_local, &d->info));
    }
    /* Before that, closing an endpoint whose peer has died can spin for ever, or harm the domain's other endpoints. */
    if (strcmp(d->info->fabric_attr->prov_name, "efa") == 0 && LIBRARY.version() < FI_VERSION(2, 5))
        return -FI_ENOPROTOOPT;
    TRY(LIBRARY.fabric(d->info->fabric_attr, &d->fabric, NULL));
    return tollfree_shim_open_domain(d);
}

/* Fails with FI_ENODATA if the provider has no such endpoints, with HAS_CONNECTIONS if it has connected ones, and with
 * FI_ENOPROTOOPT if it is too old an efa. */
int tollfree_shim_datagrams(const char *provider, const char *host, int is_local, struct domain **opened)
{
    struct domain *d = *opened = calloc(1, sizeof *d);
    int result = d ? furnish(d, provider, host, is_local) : -FI_ENOMEM;
    if (d && result < 0)
        tollfree_shim_discard(d);
    return result;
}

/* Puts an endpoint that has an IP address on the connection's interface, at a free port. */
static int place_beside(struct fid_ep *connection, struct fi_info *info)
{
    union { struct sockaddr any; struct sockaddr_in four; struct sockaddr_in6 six; } near;
    size_t size = sizeof near;
    TRY(fi_getname(&connection->fid, &near, &size));
    if (info->src_addrlen != size)
        return -FI_EADDRNOTAVAIL;
    *(near.any.sa_family == AF_INET ? &near.four.sin_port : &near.six.sin6_port) = 0;
    memcpy(info->src_addr, &near, size);
    free(info->dest_addr);
    info->dest_addr = NULL;
    info->dest_addrlen = 0;
    return 0;
}

static int assemble(struct domain *d, struct fi_info *info, struct fid_ep *connection, struct port *p)
{
    struct fi_av_attr peers = {.type = FI_AV_TABLE, .count = 1};
    struct fi_cq_attr completions = {.size = 4 * DEPTH, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
    /* The efa provider aborts the process on an error that has no operation, unless it has this queue for it. */
    struct fi_eq_attr events = {.size = 16, .wait_obj = FI_WAIT_NONE};
    if (has_ip_addresses(info))
        TRY(place_beside(connection, info));
    TRY(fi_av_open(d->domain, &peers, &p->peers, NULL));
    TRY(fi_cq_open(d->domain, &completions, &p->completions, NULL));
    TRY(fi_eq_open(d->fabric, &events, &p->events, NULL));
    TRY(fi_endpoint(d->domain, info, &p->endpoint, NULL));
    TRY(fi_ep_bind(p->endpoint, &p->peers->fid, 0));
    TRY(fi_ep_bind(p->endpoint, &p->completions->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_ep_bind(p->endpoint, &p->events->fid, 0));
    return fi_enable(p->endpoint);
}

/* It may leave a port to close even when it fails. `size` is the room for the name, and then its length. */
int tollfree_shim_port_open(struct domain *d, struct fid_ep *connection, struct port **opened, void *name, size_t *size)
{
    struct fi_info *info = LIBRARY.dupinfo(d->info);
    struct port *p = *opened = calloc(1, sizeof *p);
    int result = p && info ? assemble(d, info, connection, p) : -FI_ENOMEM;
    LIBRARY.freeinfo(info);
    return result < 0 ? result : fi_getname(&p->endpoint->fid, name, size);
}

void tollfree_shim_port_close(struct port *p)
{
    if (p) {
        tollfree_shim_retire(p->endpoint);
        tollfree_shim_close(p->peers);
        tollfree_shim_close(p->completions);
        tollfree_shim_close(p->events);
    }
    free(p);
}

int tollfree_shim_port_aim(struct port *p, const void *name)
{
    return fi_av_insert(p->peers, name, 1, &p->peer, 0, NULL) == 1 ? 0 : -FI_EHOSTUNREACH;
}

int tollfree_shim_port_receive(struct port *p, void *start, size_t size, void *descriptor, uint64_t token, uint64_t tag)
{
    return (int)fi_trecv(p->endpoint, start, size, descriptor, FI_ADDR_UNSPEC, tag, 0, (void *)token);
}

/* This and a write complete only when the peer has the bytes. */
int tollfree_shim_port_send(struct port *p, void *start, size_t size, void *descriptor, uint64_t token, uint64_t tag)
{
    struct iovec local = {start, size};
    struct fi_msg_tagged message = {
        .msg_iov = &local, .desc = &descriptor, .iov_count = 1, .addr = p->peer, .tag = tag, .context = (void *)token};
    return (int)fi_tsendmsg(p->endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

int tollfree_shim_port_move(
    struct port *p, void *start, size_t size, void *descriptor, uint64_t token, int writes, uint64_t address, uint64_t key)
{
    struct iovec local = {start, size};
    struct fi_rma_iov remote = {address, size, key};
    struct fi_msg_rma message = {.msg_iov = &local, .desc = &descriptor, .iov_count = 1, .addr = p->peer,
        .rma_iov = &remote, .rma_iov_count = 1, .context = (void *)token};
    return (int)(writes ? fi_writemsg(p->endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                        : fi_readmsg(p->endpoint, &message, FI_COMPLETION));
}

/* As for a domain, but it drops what belongs to no operation of this side's, since a stranger can cause that. A port
 * that is really broken carries no more beats. */
int tollfree_shim_port_complete(struct port *p, struct completion *taken)
{
    struct fi_eq_err_entry failure = {0};
    int count = tollfree_shim_take(p->completions, taken), kept = 0;
    if (count == 0)
        fi_eq_readerr(p->events, &failure, 0);
    for (int i = 0; i < count; i++)
        if (taken[i].token != 0)
            taken[kept++] = taken[i];
    return kept;
}
