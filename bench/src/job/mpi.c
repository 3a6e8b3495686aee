/* Open MPI's side of the `job` suite: `mpi SECONDS WORK...`. It does what peer.rs does, and prints the same. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, WINDOW = 8 };

static int rank;
static char *buffers[WINDOW];

static void ping_pong(int size) {
    if (rank == 0) MPI_Send(buffers[0], size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffers[0], size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(buffers[0], size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void stream(int size) {
    MPI_Request requests[WINDOW];
    for (int index = 0; index < WINDOW; index++) {
        if (rank == 0) MPI_Isend(buffers[index], size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[index]);
        else MPI_Irecv(buffers[index], size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[index]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void barrier(int size) {
    (void)size;
    MPI_Barrier(MPI_COMM_WORLD);
}

static void all_reduce(int size) {
    MPI_Allreduce(MPI_IN_PLACE, buffers[0], size / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static const struct { const char *name; void (*step)(int); int size, transfers; } WORKS[] = {
    {"latency-8", ping_pong, 8, 2}, {"ping-pong-1m", ping_pong, MIB, 2}, {"bandwidth-1m", stream, MIB, WINDOW},
    {"barrier", barrier, 0, 1}, {"all-reduce-8", all_reduce, 8, 1}, {"all-reduce-1m", all_reduce, MIB, 1},
};

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int index = 0; index < WINDOW; index++) buffers[index] = memset(malloc(MIB), 1, MIB);
    for (int word = 2; word < argc; word++) {
        for (size_t index = 0; index < sizeof WORKS / sizeof *WORKS; index++) {
            if (strcmp(WORKS[index].name, argv[word]) != 0) continue;
            double took = 0;
            long count = 0;
            while (took < atof(argv[1]) / 2) {
                count = count ? 2 * count : 1;
                MPI_Barrier(MPI_COMM_WORLD);
                double start = MPI_Wtime();
                for (long step = 0; step < count; step++) WORKS[index].step(WORKS[index].size);
                took = MPI_Wtime() - start;
                MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
            }
            if (rank == 0) printf("%s %f\n", argv[word], 1e9 * took / count / WORKS[index].transfers);
        }
    }
    return MPI_Finalize();
}
