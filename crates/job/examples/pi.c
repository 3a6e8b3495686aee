/* Integrates pi on all nodes: each takes slices from a shared counter, and they add their sums up.
 *
 *   cc pi.c $(pkg-config --cflags --libs tollfree) -o pi
 *   tollfree launch --hosts a,b,c -- ./pi
 */

#include <stdio.h>
#include <stdlib.h>

#include <tollfree_job.h>

enum { SLICES = 100, STEPS = 10000 };

static void check(int ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", tollfree_error());
        exit(1);
    }
}

int main(void) {
    tollfree_job *job = tollfree_job_join();
    check(job != NULL);

    /* Every node has a counter, and all use node 0's. */
    char name[128];
    tollfree_region *own = tollfree_region_new(8, TOLLFREE_READ_WRITE);
    check(own && tollfree_job_name(job, "next", name, sizeof name) == 0 && tollfree_region_export(own, name) == 0);
    tollfree_import *counter = tollfree_job_open(job, 0, "next");
    check(counter != NULL);

    double sum = 0;
    for (uint64_t slice;;) {
        check(tollfree_import_update(counter, 0, TOLLFREE_ADD, 1, 0, &slice) == 0);
        if (slice >= SLICES) break;
        for (int step = 0; step < STEPS; step++) {
            double x = (slice * STEPS + step + 0.5) / (SLICES * STEPS);
            sum += 4 / (1 + x * x) / (SLICES * STEPS);
        }
    }

    tollfree_team *all = tollfree_team_new(job, NULL, 0);
    check(tollfree_team_reduce(all, 0, &sum, 1, TOLLFREE_DOUBLE, TOLLFREE_SUM) == 0);
    if (tollfree_job_node(job) == 0) printf("%.9f on %d nodes\n", sum, tollfree_job_count(job));
    tollfree_team_free(all);
    tollfree_import_free(counter);
    tollfree_region_free(own);
    return tollfree_job_leave(job);
}
