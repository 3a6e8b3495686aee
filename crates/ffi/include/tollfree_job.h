/* tollfree: one program on many nodes. Messages, collectives, fan-out and shared virtual memory.
 *
 * Build with `pkg-config --cflags --libs tollfree`. The manual is jobs.md, and the rules at the top of tollfree.h hold.
 *
 * A call that depends on a node fails with ECONNRESET once that has died, and with EPIPE once it has left.
 * A signal does not end a join, a spawn, a send, an update, a collective or a close, which could not be called again.
 * Only one fiber or thread at a time may use a pending, a spawned, a publisher or a subscriber.
 */

#ifndef TOLLFREE_JOB_H
#define TOLLFREE_JOB_H

#include "tollfree.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The node that the last failed call of this header's was about, or -1. It lasts as long as tollfree_error(). */
int tollfree_failed_node(void);

/* Jobs. */

typedef struct tollfree_job tollfree_job;

/* Waits for every node that was started with this one. A program that is started alone is a job of one. */
tollfree_job *tollfree_job_join(void);

/* Leaves in good order, and frees the job. A node that ends without this counts as dead. */
int tollfree_job_leave(tollfree_job *job);

/* This node's number, and how many nodes have joined so far, including those that have gone. */
int tollfree_job_node(const tollfree_job *job);
int tollfree_job_count(const tollfree_job *job);

/* Waits until `count` nodes have joined. */
int tollfree_job_wait_for(const tollfree_job *job, int count);

enum { TOLLFREE_NODE_JOINED = 1, TOLLFREE_NODE_LEFT = 2, TOLLFREE_NODE_DIED = 3 };

/* They return what the next node did, and store its number in `node`, which is optional. Polling may give EAGAIN. */
int tollfree_job_wait_event(const tollfree_job *job, int *node);
int tollfree_job_poll_event(const tollfree_job *job, int *node);

/* The name to export or bind, and the address at which other nodes find that. ERANGE unless `size` has room for the
 * text and its NUL, for which 128 bytes always do. */
int tollfree_job_name(const tollfree_job *job, const char *name, char *buffer, size_t size);
int tollfree_job_address(const tollfree_job *job, int node, const char *name, char *buffer, size_t size);

/* Imports a node's region by that name. It waits until the region is exported, or the node has gone. */
tollfree_import *tollfree_job_open(const tollfree_job *job, int node, const char *name);

/* As tollfree_import_open, but it waits until the name is exported. */
tollfree_import *tollfree_import_open_waiting(const char *address);

/* The "messages" that this node has sent, their "bytes", or the "copied_bytes" that did not go straight to a buffer. */
int64_t tollfree_job_traffic(const tollfree_job *job, const char *key);

typedef struct tollfree_spawned tollfree_spawned;

/* Starts a new node, and waits until it has joined. Both lists end with NULL. `login` is optional: it is a command such
 * as {"ssh", "HOST", NULL} that leads to another host, and node 0 must then have TOLLFREE_LISTEN or TOLLFREE_ROOT. */
tollfree_spawned *tollfree_job_spawn(const tollfree_job *job, const char *const *login, const char *const *argv);
int tollfree_spawned_node(const tollfree_spawned *spawned);
int tollfree_spawned_kill(tollfree_spawned *spawned);

/* Waits for its process, and nothing cuts that short. Returns the status as waitpid gives it. */
int tollfree_spawned_wait(tollfree_spawned *spawned);

/* The node runs on. */
int tollfree_spawned_free(tollfree_spawned *spawned);

/* Messages. Two from one node that one receive could take arrive in order. A tag is 0 or more. */

enum { TOLLFREE_ANY = -1 };

typedef struct tollfree_envelope {
    int node;
    int64_t tag;
    size_t length;
} tollfree_envelope;

/* Up to 32 KiB are buffered. A longer message waits for its receive, and goes straight into that one's buffer. */
int tollfree_job_send(const tollfree_job *job, int to, int64_t tag, const void *bytes, size_t length);

/* `from` and `tag` may be TOLLFREE_ANY, and `envelope` is optional. If the message is longer than the buffer, this gives
 * EINVAL, and leaves the message. A receive from any node fails once for each death, and when all others have gone. */
int tollfree_job_receive(const tollfree_job *job, int from, int64_t tag, void *buffer, size_t length, tollfree_envelope *envelope);

/* They give the envelope that a receive would, and leave the message. The second gives EAGAIN instead of waiting. */
int tollfree_job_probe(const tollfree_job *job, int from, int64_t tag, tollfree_envelope *envelope);
int tollfree_job_try_probe(const tollfree_job *job, int from, int64_t tag, tollfree_envelope *envelope);

typedef struct tollfree_pending tollfree_pending;

/* These never wait. The buffer is the library's until a wait or a poll has given the outcome, or the pending is freed. */
tollfree_pending *tollfree_job_start_send(const tollfree_job *job, int to, int64_t tag, const void *bytes, size_t length);
tollfree_pending *tollfree_job_start_receive(const tollfree_job *job, int from, int64_t tag, void *buffer, size_t length);

/* They give the outcome, and can be called again. The second gives EAGAIN instead of waiting. */
int tollfree_pending_wait(tollfree_pending *pending, tollfree_envelope *envelope);
int tollfree_pending_poll(tollfree_pending *pending, tollfree_envelope *envelope);

/* Calls it off, and returns 0, or 1 if it has succeeded after all. A long send may still arrive, from a copy. */
int tollfree_pending_cancel(tollfree_pending *pending, tollfree_envelope *envelope);

/* Cancels it first. */
int tollfree_pending_free(tollfree_pending *pending);

/* Collectives. Every node of a team calls the same ones in the same order, or all get EINVAL. A root is a node's number. */

typedef struct tollfree_team tollfree_team;

/* The team of these nodes, in the order of their numbers. If `nodes` is NULL, it has all that have joined so far. */
tollfree_team *tollfree_team_new(const tollfree_job *job, const int *nodes, size_t count);
int tollfree_team_free(tollfree_team *team);

enum { TOLLFREE_UINT8 = 1, TOLLFREE_INT32, TOLLFREE_UINT32, TOLLFREE_INT64, TOLLFREE_UINT64, TOLLFREE_FLOAT, TOLLFREE_DOUBLE };
enum { TOLLFREE_SUM = 1, TOLLFREE_PRODUCT, TOLLFREE_MIN, TOLLFREE_MAX, TOLLFREE_AND, TOLLFREE_OR, TOLLFREE_XOR };

int tollfree_team_barrier(const tollfree_team *team);
int tollfree_team_broadcast(const tollfree_team *team, int root, void *buffer, size_t length);

/* They combine `count` values of a `type`, in place: at the root only, or at every node. */
int tollfree_team_reduce(const tollfree_team *team, int root, void *values, size_t count, int type, int reduction);
int tollfree_team_all_reduce(const tollfree_team *team, void *values, size_t count, int type, int reduction);

/* The root's `buffer`, of `size` bytes, gets each node's block. The others may pass NULL and 0. The two must not overlap. */
int tollfree_team_gather(const tollfree_team *team, int root, const void *block, size_t length, void *buffer, size_t size);

/* Cuts `length` bytes into a block for each node. Those that come go into `buffer`, which must not overlap them. */
int tollfree_team_all_to_all(const tollfree_team *team, const void *blocks, size_t length, void *buffer, size_t size);

/* Remote atomics. */

enum { TOLLFREE_ADD = 8, TOLLFREE_SWAP, TOLLFREE_COMPARE_SWAP };

/* They change the word at `offset`, a multiple of 8, and store what it held in `old`, which is optional. `update` is one
 * of those three, TOLLFREE_AND, TOLLFREE_OR or TOLLFREE_XOR. Only TOLLFREE_COMPARE_SWAP uses `expected`. */
int tollfree_import_update(const tollfree_import *imported, size_t offset, int update, uint64_t operand, uint64_t expected, uint64_t *old);
int tollfree_region_update(const tollfree_region *region, size_t offset, int update, uint64_t operand, uint64_t expected, uint64_t *old);

/* Fan-out: frames that the readers on a host see in place. Each other host gets one copy. It needs no job. */

typedef struct tollfree_publisher tollfree_publisher;
typedef struct tollfree_subscriber tollfree_subscriber;

/* What a reader does that is `depth` frames behind. */
enum { TOLLFREE_HOLDS_BACK = 1, TOLLFREE_MISSES = 2 };

tollfree_publisher *tollfree_publisher_new(const char *name, size_t frame_length, size_t depth, int slow_reader);
int tollfree_publisher_free(tollfree_publisher *publisher);

/* The next frame's buffer. Any other call on the publisher ends the loan. */
void *tollfree_publisher_loan(tollfree_publisher *publisher);

/* Publishes the first `length` bytes of the loan, and returns the frame's number. */
int64_t tollfree_publisher_publish(tollfree_publisher *publisher, size_t length);

/* Waits until there are `count` readers or more, and returns how many there are. */
int tollfree_publisher_wait_for_readers(tollfree_publisher *publisher, size_t count);

/* Waits until every reader has finished with every frame, or has gone. */
int tollfree_publisher_flush(tollfree_publisher *publisher);

typedef struct tollfree_frame {
    const void *bytes; /* They cannot be written, and last until the next call on the subscriber. */
    size_t length;
    uint64_t sequence;
    uint64_t missed; /* How many frames just before this one. */
} tollfree_frame;

/* The second waits until there is a writer. */
tollfree_subscriber *tollfree_subscriber_open(const char *address);
tollfree_subscriber *tollfree_subscriber_open_waiting(const char *address);
int tollfree_subscriber_free(tollfree_subscriber *subscriber);

/* After the last frame they give EPIPE, or ECONNRESET if the writer died. The second gives EAGAIN instead of waiting. */
int tollfree_subscriber_receive(tollfree_subscriber *subscriber, tollfree_frame *frame);
int tollfree_subscriber_poll(tollfree_subscriber *subscriber, tollfree_frame *frame);

/* Finishes with the last frame now. */
int tollfree_subscriber_release(tollfree_subscriber *subscriber);

/* Shared virtual memory. A node sees another's writes after a lock that the other has unlocked since, or a barrier.
 * A system call that is given shared bytes may fail with EFAULT. A later handler of SIGSEGV must call the earlier one. */

typedef struct tollfree_space tollfree_space;

/* A collective that makes `count` parts of these lengths, all zeros, at the same addresses on every node. */
tollfree_space *tollfree_space_new(const tollfree_team *team, const size_t *lengths, size_t count);

/* Waits until every node has called it. It frees the space even if it fails. */
int tollfree_space_close(tollfree_space *space);

void *tollfree_space_part(const tollfree_space *space, size_t index);

/* Any number is a lock. Unlocking one that this node does not hold gives EPERM. */
int tollfree_space_lock(const tollfree_space *space, uint64_t lock);
int tollfree_space_unlock(const tollfree_space *space, uint64_t lock);

/* One thread or fiber of each node calls it. */
int tollfree_space_barrier(const tollfree_space *space);

/* This node's "read_faults", "write_faults", "fetched_bytes" or "diff_bytes". */
int64_t tollfree_space_count(const tollfree_space *space, const char *key);

#ifdef __cplusplus
}
#endif

#endif
