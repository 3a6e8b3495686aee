/* What the shim's two files share. The caller makes one call at a time. A failure is a negative libfabric error number. */

#define _GNU_SOURCE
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
#define TRY(call) do { int failure = (int)(call); if (failure < 0) return failure; } while (0)

/* The only functions that are not reached through an object. */
extern struct library {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    __typeof__(fi_version) *version;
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
int tollfree_shim_take(struct fid_cq *completions, struct completion *taken);
void tollfree_shim_close(void *object);
void tollfree_shim_retire(struct fid_ep *endpoint);
void tollfree_shim_discard(struct domain *d);
