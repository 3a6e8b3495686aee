/* libfabric, behind plain functions. Its data calls are inline and its structures grow, so only C should see them. */

#include "shim.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>

/* The longest write, as in importer.rs. */
#define STRIDE (1 << 20)

struct library LIBRARY;

/* These three are mirrored in sys.rs. */
struct traits { uint64_t inject; int descriptors[2]; };
struct event { int kind, error; void *subject; };
enum { REQUESTED, CONNECTED, ENDED };

/* The PSM libraries that some builds link take over fatal signals as they load. */
static int is_usurped(const struct sigaction *action)
{
    Dl_info owner;
    return dladdr((void *)action->sa_sigaction, &owner) && owner.dli_fname
        && (strstr(owner.dli_fname, "infinipath") || strstr(owner.dli_fname, "libpsm"));
}

/* Returns null, or why it failed. */
const char *tollfree_shim_load(void)
{
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
    enum { COUNT = sizeof signals / sizeof *signals };
    struct sigaction before[COUNT], after;
    for (int i = 0; i < COUNT; i++)
        sigaction(signals[i], NULL, &before[i]);
    void *handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return dlerror();
    for (int i = 0; i < COUNT; i++)
        if (sigaction(signals[i], NULL, &after) == 0 && is_usurped(&after))
            sigaction(signals[i], &before[i], NULL);
#define FIND(name) (LIBRARY.name = dlsym(handle, "fi_" #name))
    FIND(open);
    return FIND(getinfo) && FIND(dupinfo) && FIND(freeinfo) && FIND(fabric) && FIND(strerror) && FIND(version)
        ? NULL : dlerror();
}

const char *tollfree_shim_explain(int error)
{
    return LIBRARY.strerror(error);
}

/* What is asked of either kind of endpoint. Null if there is no memory. */
struct fi_info *tollfree_shim_hints(const char *provider, enum fi_ep_type type)
{
    struct fi_info *hints = LIBRARY.dupinfo(NULL);
    if (!hints)
        return NULL;
    hints->mode = FI_RX_CQ_DATA;
    hints->ep_attr->type = type;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    /* A message that finds no buffer posted waits for one. */
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
    return hints;
}

/* Finds a provider for a local address, if `flags` has FI_SOURCE, or for a peer's. Given `beside`, the route to that
 * peer must start at the same interface. */
static int find(const char *provider, const char *host, const char *port, uint64_t flags, const struct fi_info *beside,
    struct fi_info **found)
{
    struct fi_info *hints = tollfree_shim_hints(provider, FI_EP_MSG);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = FI_MSG | FI_RMA;
    hints->addr_format = strchr(host, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    /* Messages keep their order, as do writes, and a message that follows a write shows that the write has landed. */
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_WAW;
    hints->ep_attr->max_order_waw_size = STRIDE;
    if (beside && beside->src_addrlen >= sizeof(struct sockaddr_in) && (hints->src_addr = malloc(beside->src_addrlen))) {
        memcpy(hints->src_addr, beside->src_addr, hints->src_addrlen = beside->src_addrlen);
        /* An IPv6 address has its port at the same place. */
        ((struct sockaddr_in *)hints->src_addr)->sin_port = 0;
    }
    int result = LIBRARY.getinfo(API, host, port, flags | FI_NUMERICHOST, hints, found);
    LIBRARY.freeinfo(hints);
    return result;
}

static int furnish(struct domain *d, const char *host, const char *port, int listens, struct traits *traits)
{
    TRY(find(NULL, host, port, listens ? FI_SOURCE : 0, NULL, &d->info));
    int mode = d->info->domain_attr->mr_mode;
    /* A device's queue must never overflow. One in software spills, and a short one stays in the cache. */
    /* FI_WAIT_POLLFD is a little faster, but the tcp provider then lists a descriptor that stays readable for ever. */
    struct fi_cq_attr completions = {
        .size = mode & FI_MR_LOCAL ? 1 << 16 : 1 << 10, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    struct fi_eq_attr events = {.wait_obj = FI_WAIT_FD};
    TRY(LIBRARY.fabric(d->info->fabric_attr, &d->fabric, NULL));
    TRY(fi_eq_open(d->fabric, &events, &d->events, NULL));
    TRY(tollfree_shim_open_domain(d));
    TRY(fi_cq_open(d->domain, &completions, &d->completions, NULL));
    TRY(fi_control(&d->completions->fid, FI_GETWAIT, &traits->descriptors[0]));
    TRY(fi_control(&d->events->fid, FI_GETWAIT, &traits->descriptors[1]));
    traits->inject = d->info->tx_attr->inject_size;
    if (!listens)
        return 0;
    TRY(fi_passive_ep(d->fabric, d->info, &d->listener, NULL));
    TRY(fi_pep_bind(d->listener, &d->events->fid, 0));
    return fi_listen(d->listener);
}

/* Closes any of libfabric's objects, each of which starts with its `fid`. */
void tollfree_shim_close(void *object)
{
    if (object)
        fi_close(object);
}

/* Closes an endpoint. One that stayed open would go on using buffers that are about to be freed. */
void tollfree_shim_retire(struct fid_ep *endpoint)
{
    int result = endpoint ? fi_close(&endpoint->fid) : 0;
    if (result < 0) {
        fprintf(stderr, "tollfree: libfabric cannot close an endpoint: %s\n", LIBRARY.strerror(-result));
        abort();
    }
}

/* Undoes an opening that failed half-way. */
void tollfree_shim_discard(struct domain *d)
{
    void *objects[] = {d->listener, d->completions, d->domain, d->events, d->fabric};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
        tollfree_shim_close(objects[i]);
    LIBRARY.freeinfo(d->info);
    free(d);
}

int tollfree_shim_open(const char *host, const char *port, int listens, struct domain **opened, struct traits *traits)
{
    struct domain *d = *opened = calloc(1, sizeof *d);
    int result = d ? furnish(d, host, port, listens, traits) : -FI_ENOMEM;
    if (d && result < 0)
        tollfree_shim_discard(d);
    return result;
}

const char *tollfree_shim_provider(struct domain *d)
{
    return d->info->fabric_attr->prov_name;
}

/* The listener's address or, given an endpoint, its own or its peer's. */
int tollfree_shim_address(struct domain *d, struct fid_ep *endpoint, int far, struct sockaddr_storage *address)
{
    size_t size = sizeof *address;
    if (!endpoint && !d->listener)
        return -FI_EADDRNOTAVAIL;
    if (far)
        return fi_getpeer(endpoint, address, &size);
    return fi_getname(endpoint ? &endpoint->fid : &d->listener->fid, address, &size);
}

static int attach(struct domain *d, struct fid_ep *endpoint)
{
    TRY(fi_ep_bind(endpoint, &d->events->fid, 0));
    TRY(fi_ep_bind(endpoint, &d->completions->fid, FI_TRANSMIT | FI_RECV));
    return fi_enable(endpoint);
}

static int is_on_device(const struct domain *d, const struct fi_info *info)
{
    return strcmp(d->info->domain_attr->name, info->domain_attr->name) == 0;
}

/* Finds the way to a peer. A verbs domain is one device, and opens no endpoint on another that the routes prefer. */
static int route(struct domain *d, const char *host, const char *port, struct fi_info **found)
{
    int result = find(tollfree_shim_provider(d), host, port, 0, NULL, found);
    if (!tollfree_shim_is_verbs(d) || (result == 0 && is_on_device(d, *found)))
        return result;
    if (result == 0)
        LIBRARY.freeinfo(*found);
    if (find(tollfree_shim_provider(d), host, port, 0, d->info, found) < 0)
        return -FI_ENETUNREACH;
    if (is_on_device(d, *found))
        return 0;
    LIBRARY.freeinfo(*found);
    return -FI_ENETUNREACH;
}

/* This and the next may leave an endpoint to close even when they fail. */
int tollfree_shim_connect(struct domain *d, const char *host, const char *port, struct fid_ep **endpoint)
{
    struct fi_info *info;
    TRY(route(d, host, port, &info));
    int result = fi_endpoint(d->domain, info, endpoint, NULL);
    if (result == 0 && (result = attach(d, *endpoint)) == 0)
        result = fi_connect(*endpoint, info->dest_addr, NULL, 0);
    LIBRARY.freeinfo(info);
    return result;
}

/* Uses up a request. With nowhere to put an endpoint, it rejects it. */
int tollfree_shim_answer(struct domain *d, struct fi_info *request, struct fid_ep **endpoint)
{
    int result = endpoint ? fi_endpoint(d->domain, request, endpoint, NULL) : -FI_ECONNREFUSED;
    if (!endpoint)
        fi_reject(d->listener, request->handle, NULL, 0);
    if (result == 0 && (result = attach(d, *endpoint)) == 0)
        result = fi_accept(*endpoint, NULL, 0);
    LIBRARY.freeinfo(request);
    return result;
}

/* `rights` has a bit each for reading and writing by this side, and then by the peer. The provider may change the key.
 * `address` becomes what a peer calls the first byte. */
int tollfree_shim_register(struct domain *d, void *start, size_t size, int rights, uint64_t *address, uint64_t *key,
    struct fid_mr **region, void **descriptor)
{
    uint64_t access = (rights & 1 ? FI_SEND | FI_WRITE : 0) | (rights & 2 ? FI_RECV | FI_READ : 0)
        | (rights & 4 ? FI_REMOTE_READ : 0) | (rights & 8 ? FI_REMOTE_WRITE : 0);
    size_t bytes = d->info->domain_attr->mr_key_size;
    if (bytes > 0 && bytes < 8)
        *key >>= 64 - 8 * bytes;
    TRY(fi_mr_reg(d->domain, start, size, access, 0, *key, 0, region, NULL));
    *address = d->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)start : 0;
    *key = fi_mr_key(*region);
    *descriptor = fi_mr_desc(*region);
    return 0;
}

int tollfree_shim_receive(struct fid_ep *endpoint, void *start, size_t size, void *descriptor, uint64_t token)
{
    return (int)fi_recv(endpoint, start, size, descriptor, 0, (void *)token);
}

int tollfree_shim_inject(struct fid_ep *endpoint, const void *start, size_t size)
{
    return (int)fi_inject(endpoint, start, size, 0);
}

/* This and a write complete when the buffer is free. What has landed is for the peer to say. */
int tollfree_shim_send(struct fid_ep *endpoint, void *start, size_t size, void *descriptor, uint64_t token)
{
    struct iovec local = {start, size};
    struct fi_msg message = {.msg_iov = &local, .desc = &descriptor, .iov_count = 1, .context = (void *)token};
    return (int)fi_sendmsg(endpoint, &message, FI_COMPLETION | FI_INJECT_COMPLETE);
}

int tollfree_shim_move(struct fid_ep *endpoint, void *start, size_t size, void *descriptor, uint64_t token,
    int writes, uint64_t address, uint64_t key)
{
    struct iovec local = {start, size};
    struct fi_rma_iov remote = {address, size, key};
    struct fi_msg_rma message = {.msg_iov = &local, .desc = &descriptor, .iov_count = 1, .rma_iov = &remote,
        .rma_iov_count = 1, .context = (void *)token};
    return (int)(writes ? fi_writemsg(endpoint, &message, FI_COMPLETION | FI_INJECT_COMPLETE)
                        : fi_readmsg(endpoint, &message, FI_COMPLETION));
}

/* Drives the provider, and takes up to BATCH completions. Returns how many. */
int tollfree_shim_take(struct fid_cq *completions, struct completion *taken)
{
    struct fi_cq_msg_entry entries[BATCH];
    ssize_t count = fi_cq_read(completions, entries, BATCH);
    for (ssize_t i = 0; i < count; i++)
        taken[i] = (struct completion){(uint64_t)entries[i].op_context, entries[i].len, 0};
    if (count != -FI_EAVAIL)
        return count < 0 ? 0 : (int)count;
    struct fi_cq_err_entry failure = {0};
    if (fi_cq_readerr(completions, &failure, 0) <= 0)
        return 0;
    *taken = (struct completion){(uint64_t)failure.op_context, 0, failure.err ? abs(failure.err) : FI_EIO};
    return 1;
}

int tollfree_shim_complete(struct domain *d, struct completion *taken)
{
    return tollfree_shim_take(d->completions, taken);
}

/* Takes an event of a connection's, if there is one. Its subject is a request, or else an endpoint. */
int tollfree_shim_event(struct domain *d, struct event *taken)
{
    /* A stranger may send data with its request. */
    union { struct fi_eq_cm_entry entry; char room[1024]; } buffer;
    uint32_t kind;
    ssize_t result = fi_eq_read(d->events, &kind, &buffer, sizeof buffer, 0);
    struct fi_eq_err_entry failure = {0};
    if (result == -FI_EAVAIL && fi_eq_readerr(d->events, &failure, 0) > 0)
        *taken = (struct event){ENDED, abs(failure.err), failure.fid};
    else if (result <= 0)
        return 0;
    else if (kind == FI_CONNREQ)
        *taken = (struct event){REQUESTED, 0, buffer.entry.info};
    else
        *taken = (struct event){kind == FI_CONNECTED ? CONNECTED : ENDED, 0, buffer.entry.fid};
    return 1;
}

void tollfree_shim_signal(struct domain *d)
{
    fi_cq_signal(d->completions);
}

/* Whether the two descriptors will become readable when there is more to do. */
int tollfree_shim_may_sleep(struct domain *d)
{
    struct fid *queues[] = {&d->completions->fid, &d->events->fid};
    return fi_trywait(d->fabric, &queues[0], 1) == FI_SUCCESS && fi_trywait(d->fabric, &queues[1], 1) == FI_SUCCESS;
}
