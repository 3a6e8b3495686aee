/* What the shim's files share. The caller makes one call at a time. A failure is a negative libfabric error number. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define API FI_VERSION(1, 9)
#define BATCH 16
/* Failures of the shim's own, under numbers that libfabric does not use. They are mirrored in sys.rs. */
#define CACHES_REGISTRATIONS EKEYREJECTED
#define HAS_CONNECTIONS EPROTOTYPE
#define TRY(call) do { int failure = (int)(call); if (failure < 0) return failure; } while (0)

/* The only functions that are not reached through an object. */
extern struct library {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    __typeof__(fi_version) *version;
    /* Null before libfabric 1.13. */
    int (*open)(uint32_t version, const char *name, void *attr, size_t size, uint64_t flags, struct fid **fid,
        void *context);
} tollfree_shim_library;
#define LIBRARY tollfree_shim_library

/* One for datagrams has only the first three. */
struct domain {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *events;
    struct fid_cq *completions;
    struct fid_pep *listener;
};

/* Mirrored in sys.rs. */
struct completion { uint64_t token, length; int error; };

struct fi_info *tollfree_shim_hints(const char *provider, enum fi_ep_type type);
int tollfree_shim_is_verbs(const struct domain *d);
int tollfree_shim_open_domain(struct domain *d);
int tollfree_shim_take(struct fid_cq *completions, struct completion *taken);
void tollfree_shim_close(void *object);
void tollfree_shim_retire(struct fid_ep *endpoint);
void tollfree_shim_discard(struct domain *d);
