/* What the verbs provider needs beyond the others: a domain without libfabric's registration cache.
 *
 * That cache registers everything for remote reads, writes and atomics, whatever was asked. It keeps a registration
 * after `fi_close`, and finds it again by address, although reservations are remapped by calls that its hooks
 * do not see.
 *
 * A domain has the cache only if the default memory monitor starts as the domain opens. The variables that choose the
 * monitor are read once, perhaps already by another user of libfabric, and setting them is unsafe among threads. So
 * this imports a monitor that refuses to start, which overrides them all. The import is refused while another monitor
 * is in use, and before libfabric 1.13 there is none. Hence the domain is then examined, and refused if it caches. */

#include "shim.h"

#include <sys/mman.h>
#include <unistd.h>

#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(1, 13)
#include <rdma/fi_ext.h>

static int refuse_to_start(struct fid_mem_monitor *monitor)
{
    (void)monitor;
    return -FI_ENOSYS;
}

/* Returns the monitor, to be closed, or null. libfabric calls nothing else of a monitor that has not started. */
static struct fid *import_monitor(void)
{
    static struct fi_ops_mem_monitor operations = {.size = sizeof operations, .start = refuse_to_start};
    static struct fid_mem_monitor monitor = {.fid.fclass = FI_CLASS_MEM_MONITOR, .export_ops = &operations};
    struct fid *cache;
    if (!LIBRARY.open || LIBRARY.open(FI_VERSION(1, 13), "mr_cache", NULL, 0, 0, &cache, NULL) < 0)
        return NULL;
    int result = fi_import_fid(cache, &monitor.fid, 0);
    fi_close(cache);
    return result < 0 ? NULL : &monitor.fid;
}
#else
static struct fid *import_monitor(void)
{
    return NULL;
}
#endif

/* A cache gives a page the same key twice, and cannot register a read-only page, since it asks to write. */
static int examine(struct domain *d, char *pages, size_t page)
{
    struct fid_mr *regions[3] = {NULL};
    int result = mprotect(pages + page, page, PROT_READ) < 0 ? -errno : 0;
    for (int i = 0; i < 2 && result == 0; i++)
        result = fi_mr_reg(d->domain, pages, page, FI_REMOTE_READ, 0, 1 + i, 0, &regions[i], NULL);
    if (result == 0
        && (fi_mr_key(regions[0]) == fi_mr_key(regions[1])
            || fi_mr_reg(d->domain, pages + page, page, FI_REMOTE_READ, 0, 3, 0, &regions[2], NULL) < 0))
        result = -CACHES_REGISTRATIONS;
    for (int i = 0; i < 3; i++)
        tollfree_shim_close(regions[i]);
    return result;
}

int tollfree_shim_is_verbs(const struct domain *d)
{
    return strstr(d->info->fabric_attr->prov_name, "verbs") != NULL;
}

/* Opens the domain of either kind of endpoint. It may leave one to close even when it fails. */
int tollfree_shim_open_domain(struct domain *d)
{
    if (!tollfree_shim_is_verbs(d))
        return fi_domain(d->fabric, d->info, &d->domain, NULL);
    struct fid *monitor = import_monitor();
    int result = fi_domain(d->fabric, d->info, &d->domain, NULL);
    /* That leaves the place free for a monitor of MPI's. */
    tollfree_shim_close(monitor);
    TRY(result);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return -FI_ENOMEM;
    result = examine(d, pages, page);
    munmap(pages, 2 * page);
    return result;
}
