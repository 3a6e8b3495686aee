/* Two RDMA devices in place of libibverbs and librdmacm, so that libfabric's own verbs provider runs without hardware.
 *
 * They carry nothing, and no connection is ever made. Each registration and its end are printed.
 * Addresses from 10.0.0.200 up, and the routes to them, belong to the second device. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
#define SUCCEEDS(name, ...) int name(__VA_ARGS__) { return 0; }

static SUCCEEDS(poll_cq, struct ibv_cq *cq, int count, struct ibv_wc *taken)
static SUCCEEDS(req_notify_cq, struct ibv_cq *cq, int solicited)
static SUCCEEDS(post_send, struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **bad)
static SUCCEEDS(post_recv, struct ibv_qp *qp, struct ibv_recv_wr *work, struct ibv_recv_wr **bad)

#define OPS {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv}
static struct ibv_device devices[] = {{.name = "first"}, {.name = "second"}};
static struct ibv_context contexts[] = {{.device = &devices[0], .ops = OPS}, {.device = &devices[1], .ops = OPS}};

static int silent_descriptor(void) { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }
static int nothing_yet(void) { return errno = EAGAIN, -1; }

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
    if (count)
        *count = 2;
    return list;
}

struct ibv_context **rdma_get_devices(int *count)
{
    static struct ibv_context *list[] = {&contexts[0], &contexts[1], NULL};
    if (count)
        *count = 2;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
void rdma_free_devices(struct ibv_context **list) {}
struct ibv_context *ibv_open_device(struct ibv_device *device) { return &contexts[device - devices]; }
SUCCEEDS(ibv_close_device, struct ibv_context *context)
/* The efa provider looks at every device. */
int efadv_query_device(struct ibv_context *context, void *attributes, uint32_t size) { return EOPNOTSUPP; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    *attributes = (struct ibv_device_attr){.max_qp = 1024, .max_qp_wr = 1024, .max_sge = 4, .max_cq = 1024,
        .max_cqe = 1 << 20, .max_mr = 1024, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old)
{
    struct ibv_port_attr *attributes = (void *)old;
    attributes->state = IBV_PORT_ACTIVE;
    attributes->active_mtu = IBV_MTU_4096;
    attributes->max_msg_sz = 1 << 30;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    *gid = (union ibv_gid){0};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }
SUCCEEDS(ibv_dealloc_pd, struct ibv_pd *pd)

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return NEW(struct ibv_comp_channel, .context = context, .fd = silent_descriptor());
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int vector)
{
    return NEW(struct ibv_cq, .context = context, .channel = channel, .cq_context = own, .cqe = size);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) { return nothing_yet(); }
SUCCEEDS(ibv_destroy_cq, struct ibv_cq *cq)
SUCCEEDS(ibv_destroy_comp_channel, struct ibv_comp_channel *channel)

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    return attributes->cap.max_inline_data > 256 ? errno = EINVAL, NULL : NEW(struct ibv_qp, .context = pd->context);
}

SUCCEEDS(ibv_destroy_qp, struct ibv_qp *qp)
SUCCEEDS(ibv_modify_qp, struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t size, uint64_t address, unsigned access)
{
    static uint32_t key;
    key++;
    dprintf(2, "device: register %s\n", access & IBV_ACCESS_REMOTE_WRITE ? "for remote writes" : "with fewer rights");
    return NEW(struct ibv_mr, .context = pd->context, .pd = pd, .addr = start, .length = size, .lkey = key, .rkey = key);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t size, int access)
{
    return ibv_reg_mr_iova2(pd, start, size, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *region) { return dprintf(2, "device: deregister\n") < 0; }

struct rdma_event_channel *rdma_create_event_channel(void) { return NEW(struct rdma_event_channel, silent_descriptor()); }
void rdma_destroy_event_channel(struct rdma_event_channel *channel) {}
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event) { return nothing_yet(); }

static struct sockaddr *copy(const struct sockaddr *address)
{
    return address ? memcpy(malloc(sizeof(struct sockaddr_in)), address, sizeof(struct sockaddr_in)) : NULL;
}

int rdma_getaddrinfo(const char *host, const char *port, const struct rdma_addrinfo *hints, struct rdma_addrinfo **found)
{
    struct sockaddr_in given = {.sin_family = AF_INET, .sin_port = htons(port ? atoi(port) : 0)};
    if (host && inet_pton(AF_INET, host, &given.sin_addr) != 1)
        return errno = EINVAL, -1;
    struct sockaddr *named = host || port ? (struct sockaddr *)&given : NULL;
    int is_passive = hints->ai_flags & RAI_PASSIVE;
    struct sockaddr *near = copy(named && is_passive ? named : hints->ai_src_addr);
    struct sockaddr *far = copy(named && !is_passive ? named : hints->ai_dst_addr);
    *found = NEW(struct rdma_addrinfo, .ai_flags = hints->ai_flags, .ai_family = AF_INET, .ai_qp_type = IBV_QPT_RC,
        .ai_port_space = RDMA_PS_TCP, .ai_src_addr = near, .ai_src_len = near ? sizeof given : 0, .ai_dst_addr = far,
        .ai_dst_len = far ? sizeof given : 0);
    return 0;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *found) {}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *own, enum rdma_port_space space)
{
    *id = NEW(struct rdma_cm_id, .channel = channel, .context = own, .ps = space);
    return 0;
}

static int is_on_second(const struct sockaddr *address)
{
    return (ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) & 0xff) >= 200;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
    id->route.addr.src_sin = *(struct sockaddr_in *)address;
    id->verbs = &contexts[is_on_second(address)];
    return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *near, struct sockaddr *far, int timeout)
{
    struct sockaddr_in routed = {.sin_family = AF_INET, .sin_addr = {inet_addr(is_on_second(far) ? "10.0.0.254" : "10.0.0.1")}};
    id->route.addr.dst_sin = *(struct sockaddr_in *)far;
    return rdma_bind_addr(id, near ? near : (struct sockaddr *)&routed);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    return (id->qp = ibv_create_qp(pd, attributes)) ? 0 : -1;
}

void rdma_destroy_ep(struct rdma_cm_id *id) {}
SUCCEEDS(rdma_destroy_id, struct rdma_cm_id *id)
SUCCEEDS(rdma_migrate_id, struct rdma_cm_id *id, struct rdma_event_channel *channel)
SUCCEEDS(rdma_listen, struct rdma_cm_id *id, int backlog)
SUCCEEDS(rdma_resolve_route, struct rdma_cm_id *id, int timeout)
SUCCEEDS(rdma_connect, struct rdma_cm_id *id, struct rdma_conn_param *parameters)
SUCCEEDS(rdma_disconnect, struct rdma_cm_id *id)

/* Plays another user of libfabric, such as MPI, which opens a domain first and so starts the cache's monitor. */
__attribute__((constructor)) static void open_another_domain(void)
{
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    if (getenv("HAS_ANOTHER_DOMAIN")
        && (fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, NULL, &info) || fi_fabric(info->fabric_attr, &fabric, NULL)
            || fi_domain(fabric, info, &domain, NULL)))
        abort();
}
