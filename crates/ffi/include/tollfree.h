/* tollfree: blocking code on fibers whose system calls enter the kernel together, and memory shared between processes.
 *
 * Build with `pkg-config --cflags --libs tollfree`. The manual is c-api.md.
 *
 * A function that fails returns -1 or NULL, and sets errno and the text of tollfree_error(). Any other int result is 0.
 * A null pointer gives EINVAL, except where it is called optional, as a callback's `arg`, and as a buffer of no bytes.
 *
 * A function that waits parks a fiber and blocks a thread. Unless it says otherwise, the wait ends with ECANCELED after
 * tollfree_cancel, and with ETIMEDOUT by tollfree_with_timeout or tollfree_set_timeout. On a thread it also ends with
 * EINTR when a signal's handler runs, unless all the program's handlers have SA_RESTART, or it is for a condition
 * variable, a barrier or a file stream.
 *
 * Any number of fibers and threads may use a handle at once, except a fiber's, a scope's, a request's, a pending
 * call's, a transfer's or a redirection's. None may be using it when it is freed. A callback must end by returning.
 */

#ifndef TOLLFREE_H
#define TOLLFREE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Why this thread's last failed tollfree call failed. Like errno, it lasts until the next call, wait or yield. */
const char *tollfree_error(void);

/* Groups: threads, called clients, that each run their own fibers. */

typedef struct tollfree_group tollfree_group;

/* One client, with stacks of 256 KiB, round robin and the adaptive wait mode. */
tollfree_group *tollfree_group_new(void);
int tollfree_group_free(tollfree_group *group);

/* Changes a setting for later runs.
 *
 *   name             any text           SETS.pool        inline | polled | threads:COUNT
 *   clients          1 to 4096          SET.wait         a MODE
 *   cpus             0,2-3 | any        SET.cpus         0,2-3 | any
 *   stack_size       16K to 1G          SET.nice         -20 to 19
 *   wait             a MODE             SET.concurrency  1 to 65536
 *   redirect         none | all | sockets+waits+sleeps+files+names+stdio+children+locks, or some of those
 *   schedule         round_robin | priority | earliest_deadline | shares:WEIGHT:WEIGHT... | random:SEED
 *
 * MODE is adaptive, none, any, some:COUNT:TIME or all:TIME, where TIME is like 250us. SET is net, file or blocking, or
 * one call: accept, connect, send, receive, open, read, write, sync, close or other. It stands for the pool that carries
 * those calls. SETS is one, or several joined by +, and they share a new pool.
 */
int tollfree_group_set(tollfree_group *group, const char *key, const char *value);

/* Runs `first` as the first fiber of each client, and returns once every fiber has ended. Nothing cuts that short.
 * If it fails, `first` was never called. */
int tollfree_group_run(tollfree_group *group, void (*first)(size_t client, void *arg), void *arg);

/* The same, but `first` returns 0, or -1 with errno set. The first failure stops the group, and this fails with it. */
int tollfree_group_try_run(tollfree_group *group, int (*first)(size_t client, void *arg), void *arg);

/* Cancels every fiber of its present run, and those that they start, and returns at once. ESRCH if it was never run. */
int tollfree_group_stop(tollfree_group *group);

/* Makes the calling thread one more client of the present run, until `first` and the thread's other fibers have ended.
 * It fails as `first` does. ESRCH if the group was never run, and EPIPE once it has ended. */
int tollfree_group_attach(tollfree_group *group, int (*first)(void *arg), void *arg);

/* The "calls" that the fibers of its present or last run have made, or the kernel "crossings" that carried them. */
int64_t tollfree_group_count(const tollfree_group *group, const char *key);

/* A running group of any process of this user's, by its name. `process` is that process's id, or 0 for any.
 * ENOENT if there is none, and EINVAL if there are several. */
typedef struct tollfree_monitor tollfree_monitor;
tollfree_monitor *tollfree_monitor_open(const char *name, pid_t process);
int tollfree_monitor_free(tollfree_monitor *monitor);
/* Its "calls", "crossings", "fibers" or "clients", its "process", or whether it is still "running". */
int64_t tollfree_monitor_count(const tollfree_monitor *monitor, const char *key);

/* Fibers. A handle works only on the client that made it (EPERM), and is freed by joining or detaching it. */

typedef struct tollfree_fiber tollfree_fiber;
typedef void *tollfree_task(void *arg);

/* Starts a fiber on the caller's client. It first runs when the caller waits or yields. EPERM off a fiber. */
tollfree_fiber *tollfree_spawn(tollfree_task *task, void *arg);

/* Waits for the fiber to end, and nothing cuts that short. `result` is optional. EDEADLK for the caller itself. */
int tollfree_join(tollfree_fiber *fiber, void **result);

/* Lets the fiber run on with no handle. */
int tollfree_detach(tollfree_fiber *fiber);

/* Makes the fiber's present wait, and every later one, fail with ECANCELED. It still ends by returning. */
int tollfree_cancel(tollfree_fiber *fiber);

/* The same for a fiber on any client of a group's present run, from any fiber or thread. ESRCH and EPIPE as above. */
typedef struct tollfree_remote tollfree_remote;
tollfree_remote *tollfree_spawn_on(tollfree_group *group, size_t client, tollfree_task *task, void *arg);
int tollfree_remote_join(tollfree_remote *remote, void **result);
int tollfree_remote_detach(tollfree_remote *remote);
int tollfree_remote_cancel(tollfree_remote *remote);

/* Names the caller, for `tollfree trace` and the report of a stack overflow. */
int tollfree_set_name(const char *name);
/* The caller's name, or "". It lasts until the name changes. */
const char *tollfree_name(void);

/* Fiber-locals. A key is any address, such as that of a static variable. The optional `destructor` gets the last value
 * when the fiber or thread ends. A key that the caller has not set has a null value. */
int tollfree_local_set(const void *key, void *value, void (*destructor)(void *value));
int tollfree_local_get(const void *key, void **value);

/* Lets the other ready fibers run first. */
int tollfree_yield(void);

int tollfree_sleep(int64_t nanoseconds);

/* Calls `task`, whose waits fail with ETIMEDOUT once the time has passed. `result` is optional. */
int tollfree_with_timeout(int64_t nanoseconds, tollfree_task *task, void *arg, void **result);

/* Gives each later wait of the caller's this time limit, or none for -1. It does not hold for sleeps, joins, mutexes, file
 * streams and libc's calls. */
int tollfree_set_timeout(int64_t nanoseconds);

/* Calls `task` out of reach of the caller's cancellation and time limit, to clean up. Both hold again afterwards.
 * `task` can set a time limit of its own. `result` is optional. */
int tollfree_shielded(tollfree_task *task, void *arg, void **result);

/* Calls `task` on a worker thread while the other fibers go on. Nothing cuts that short. `result` is optional. */
int tollfree_blocking(tollfree_task *task, void *arg, void **result);

/* Makes any system calls together, in no particular order, and returns once each has its result: a value, or an errno
 * negated. It needs no group. A call that io_uring lacks runs on a worker thread, so none may concern its own thread. */
typedef struct tollfree_syscall {
    long number, arguments[6], result;
} tollfree_syscall;
int tollfree_batch(tollfree_syscall *calls, size_t count);

/* Structured parallelism. The manual is reference/parallelism.md.
 *
 * Each callback here returns 0, or -1 with errno set. The first failure cancels the rest of the work, and the function
 * that ran it fails with that errno. Cancelling its caller cancels the work, and the caller's time limit holds for it.
 */

typedef struct tollfree_scope tollfree_scope;
typedef int tollfree_work(void *arg);
typedef int tollfree_chunk(size_t begin, size_t end, void *arg);

/* Calls `body`, and returns once it and the scope's fibers have ended. The handle lasts until then, and works only on
 * the caller's thread (EPERM). The fibers may outlive the variables of `body`, but not those of the caller. */
int tollfree_scope_run(int (*body)(tollfree_scope *scope, void *arg), void *arg);
/* Starts a fiber on the caller's client. EPERM off a fiber, unless under tollfree_sequentially. */
int tollfree_scope_spawn(tollfree_scope *scope, tollfree_work *work, void *arg);
/* Cancels its fibers, present and future, but not its body. ECANCELED or EOWNERDEAD from one is then no failure. */
int tollfree_scope_cancel(tollfree_scope *scope);
/* As tollfree_scope_run, but its fibers fail alone: each failure other than ECANCELED is only reported to `failed`. */
typedef void tollfree_failed(int error, const char *text, void *arg);
int tollfree_scope_supervise(int (*body)(tollfree_scope *scope, void *arg), tollfree_failed *failed, void *arg);
/* Gives its fibers this long to end, cancels the rest, and returns their number. Only the body may (EPERM). */
ssize_t tollfree_scope_drain(tollfree_scope *scope, int64_t nanoseconds);

#define TOLLFREE_BLOCKED 0 /* one chunk for each client; `size` must be 0 */
#define TOLLFREE_CYCLIC 1  /* chunks of `size`, dealt to the clients in turn */
#define TOLLFREE_DYNAMIC 2 /* chunks of `size`, each taken by the first client that is free */

/* Has the group's clients call `chunk` for ranges that together cover 0 to `count`. Off a fiber, the caller does. */
int tollfree_parallel_for(size_t count, int how, size_t size, tollfree_chunk *chunk, void *arg);

/* Calls `work`, whose scopes call each fiber as it is spawned, and whose loops run in order on the caller. A wait for a
 * flag, a counter or a barrier that would block fails with EDEADLK. */
int tollfree_sequentially(tollfree_work *work, void *arg);

/* Flags, counters and barriers, for any fibers and threads. After _fail, one stays as it is for good: changes, and
 * waits that it does not satisfy, give EOWNERDEAD and a text with `why`. Whoever has passed a wait may free it, even
 * if the call that let them through has yet to return. */

typedef struct tollfree_flag tollfree_flag;
typedef struct tollfree_counter tollfree_counter;
typedef struct tollfree_barrier tollfree_barrier;

tollfree_flag *tollfree_flag_new(void);
int tollfree_flag_free(tollfree_flag *flag);
/* `value` may be null. EEXIST if it is set already. */
int tollfree_flag_set(tollfree_flag *flag, void *value);
/* `value` is optional. */
int tollfree_flag_wait(tollfree_flag *flag, void **value);
int tollfree_flag_fail(tollfree_flag *flag, const char *why);

/* It starts at 0. */
tollfree_counter *tollfree_counter_new(void);
int tollfree_counter_free(tollfree_counter *counter);
/* EINVAL if it would overflow. */
int tollfree_counter_add(tollfree_counter *counter, uint64_t amount);
/* Waits until it is at least `value`. */
int tollfree_counter_wait(tollfree_counter *counter, uint64_t value);
int tollfree_counter_fail(tollfree_counter *counter, const char *why);

/* For at least one party, and any number of rounds. */
tollfree_barrier *tollfree_barrier_new(size_t parties);
int tollfree_barrier_free(tollfree_barrier *barrier);
/* Waits for the rest of the round. A party that is cancelled or times out here makes the barrier fail. */
int tollfree_barrier_wait(tollfree_barrier *barrier);
int tollfree_barrier_fail(tollfree_barrier *barrier, const char *why);

/* Scheduling. See reference/parallelism.md. Times are nanoseconds, and moments are on CLOCK_MONOTONIC. */

#define TOLLFREE_PRIORITY 1 /* 32 bits, and the highest runs first */
#define TOLLFREE_DEADLINE 2 /* a moment, or -1 for none */
#define TOLLFREE_SHARE 3    /* a place among the weights, from 0 */
#define TOLLFREE_CUSTOM 4   /* anything */

/* Gives the calling fiber a setting of one of those kinds. A built-in schedule ignores the kinds that it has no use
 * for, and starts a fiber with its parent's setting. Off a fiber, it does nothing. */
int tollfree_setting(int kind, int64_t value);

/* What a policy is told. Each kind of setting is an event too, and returning an errno refuses that setting. */
#define TOLLFREE_SPAWNED 16 /* `fiber` is new, and `value` is its parent or -1 */
#define TOLLFREE_READY 17   /* `fiber` wants a turn */
#define TOLLFREE_PICK 18    /* return the ready fiber to run next */
#define TOLLFREE_STOPPED 19 /* the turn of `fiber` is over, and took `value` */
#define TOLLFREE_ENDED 20   /* the same, for its last turn */
#define TOLLFREE_WAKE_AT 21 /* return the moment at which to be woken */
#define TOLLFREE_WOKEN 22   /* that has come, and `value` is the present */
#define TOLLFREE_BATCH 23   /* return 1 to send the batch, which has `value` calls, before the next turn */

/* Returns -1 to leave any event to the client, as it must for one that it does not know. It runs on the client's thread
 * and as no fiber. Fibers are small numbers, which are used again. Whatever it returns, every ready fiber gets to run. */
typedef int64_t tollfree_policy(size_t client, int event, size_t fiber, int64_t value, void *arg);

/* Schedules later runs by `policy`, until the key `schedule` is set. */
int tollfree_group_policy(tollfree_group *group, tollfree_policy *policy, void *arg);

/* Redirection: plain libc calls park the fiber that makes them, and join its client's batch. */

#define TOLLFREE_SOCKETS 1u
#define TOLLFREE_WAITS 2u /* poll, select and epoll */
#define TOLLFREE_SLEEPS 4u
#define TOLLFREE_FILES 8u
#define TOLLFREE_NAMES 16u /* name look-up */
#define TOLLFREE_STDIO 32u
#define TOLLFREE_CHILDREN 64u /* waitpid and its like, system and pclose */
#define TOLLFREE_LOCKS 128u   /* condition variables, semaphores, and mutexes that another thread holds */
#define TOLLFREE_ALL 255u

/* Redirects these sets of calls, and no others, for the calling fiber. A new fiber starts with its group's `redirect`.
 * EPERM off a fiber. ENOTSUP if the library was loaded after libc, as by dlopen. */
int tollfree_redirect(unsigned sets);

/* Synchronisation, between any fibers and threads. Unlike pthread's, it lets a waiting fiber's siblings run. */

typedef struct tollfree_mutex tollfree_mutex;
typedef struct tollfree_cond tollfree_cond;
typedef struct tollfree_channel tollfree_channel;

tollfree_mutex *tollfree_mutex_new(void);
/* EBUSY while it is locked. */
int tollfree_mutex_free(tollfree_mutex *mutex);
/* Nothing cuts this wait short. EDEADLK if the caller holds it. */
int tollfree_mutex_lock(tollfree_mutex *mutex);
/* EBUSY if it is locked. */
int tollfree_mutex_trylock(tollfree_mutex *mutex);
/* EPERM unless the caller holds it. */
int tollfree_mutex_unlock(tollfree_mutex *mutex);

tollfree_cond *tollfree_cond_new(void);
/* Waiters that have been woken need not have run yet. */
int tollfree_cond_free(tollfree_cond *cond);
/* EPERM unless the caller holds the mutex. It holds it again afterwards, also after ECANCELED and ETIMEDOUT. */
int tollfree_cond_wait(tollfree_cond *cond, tollfree_mutex *mutex);
int tollfree_cond_signal(tollfree_cond *cond);
int tollfree_cond_broadcast(tollfree_cond *cond);

/* A queue of up to `capacity` pointers, at least 1. It never looks at them, and they may be null. */
tollfree_channel *tollfree_channel_new(size_t capacity);
/* Once it is closed, receivers that were waiting need not have returned yet. */
int tollfree_channel_free(tollfree_channel *channel);
/* Waits while it is full. EPIPE once it is closed. */
int tollfree_channel_send(tollfree_channel *channel, void *value);
/* Waits while it is empty. EPIPE once it is closed and every value has been received. */
int tollfree_channel_receive(tollfree_channel *channel, void **value);
/* Refuses later sends. Those that are already waiting go on. */
int tollfree_channel_close(tollfree_channel *channel);

/* File streams: a whole file, in order, at the speed of its device. One fiber or thread at a time may use a stream.
 *
 * A stream starts at the descriptor's position and has a duplicate of it, so the caller still closes its own. EINVAL for
 * a socket. After ECANCELED or ETIMEDOUT a stream can go on, and has lost nothing.
 *
 * The descriptor loses O_DIRECT. A reader leaves its position alone, and a writer's flush brings it up to date. Freeing a
 * stream keeps the process's fcntl locks on the file: while there are any, the duplicate stays open for the next stream.
 */

typedef struct tollfree_reader tollfree_reader;
typedef struct tollfree_writer tollfree_writer;

tollfree_reader *tollfree_reader_new(int fd);
int tollfree_reader_free(tollfree_reader *reader);
/* Lends the next part of the file until the reader is next used, and returns its length: 0 at the end. */
ssize_t tollfree_reader_next(tollfree_reader *reader, const void **bytes);

tollfree_writer *tollfree_writer_new(int fd);
/* Returns how many bytes it took: fewer than `length` only if it met an error, which the next call then gives.
 * A failed write may be reported late, and then every later call fails too. */
ssize_t tollfree_writer_write(tollfree_writer *writer, const void *bytes, size_t length);
/* Makes every byte so far part of the file. It does not wait for the disk. */
int tollfree_writer_flush(tollfree_writer *writer);
/* Waits until every byte is on the disk, or reports why not. It frees the writer even if it fails. */
int tollfree_writer_finish(tollfree_writer *writer);

/* Regions: memory that other processes write and read directly, with no system call.
 *
 * A name has up to 64 ASCII letters, digits, `.`, `_` and `-`. An address is one of this user's names, UID/NAME, or
 * HOST:PORT/NAME for another host: see clusters.md.
 * Besides those that wait, these may let other fibers run: any function here or of RPC that makes or frees a handle,
 * and tollfree_region_export, _unexport and _write.
 */

typedef struct tollfree_region tollfree_region;
typedef struct tollfree_import tollfree_import;

/* Admits a process by returning non-zero. An id is -1 if it has none here. It runs on a thread of the library's.
 * Its `arg` must last until the region or server is freed, even if the rule is replaced. */
typedef int tollfree_rule(uid_t user, pid_t process, void *arg);

/* What importers may do. */
#define TOLLFREE_READ 1
#define TOLLFREE_READ_WRITE 3

/* `size` bytes of zeros, aligned to a page. */
tollfree_region *tollfree_region_new(size_t size, int access);
/* Also unexports it. */
int tollfree_region_free(tollfree_region *region);
/* Replaces the rule for who may import, which at first admits only this user. */
int tollfree_region_allow(tollfree_region *region, tollfree_rule *rule, void *arg);
int tollfree_region_export(tollfree_region *region, const char *name);
/* Gives up its names, and takes the memory back from every importer. The bytes and their address stay. */
int tollfree_region_unexport(tollfree_region *region);
/* Its first byte. Importers may change any byte at any moment, so check a copy, never the original. */
void *tollfree_region_data(tollfree_region *region);
int tollfree_region_read(const tollfree_region *region, size_t offset, void *buffer, size_t length);
int tollfree_region_write(tollfree_region *region, size_t offset, const void *bytes, size_t length);
/* Waits for a notification. Its three parts are optional. ECONNRESET and EPROTO report one lost importer, and the
 * region goes on. EPIPE once it is unexported and has none left. */
int tollfree_region_wait(tollfree_region *region, size_t *offset, size_t *length, uint64_t *word);
/* The same, with EAGAIN in place of a wait. */
int tollfree_region_poll(tollfree_region *region, size_t *offset, size_t *length, uint64_t *word);
/* For an event loop: when this descriptor is readable, poll until EAGAIN. Never read or close it. */
int tollfree_region_fd(tollfree_region *region);

/* Each import gives one TOLLFREE_ARRIVED, then its notifications, and then one TOLLFREE_LEFT. */
#define TOLLFREE_ARRIVED 1
#define TOLLFREE_NOTIFIED 2
#define TOLLFREE_LEFT 3

typedef struct tollfree_region_event {
    int kind;
    /* How it left: 0 if the import was freed or the region unexported, ECONNRESET if its process ended without freeing
     * it, and EPROTO if it broke the protocol. */
    int error;
    /* The same in all events of one import, and in no other's. */
    uint64_t importer;
    /* As a rule sees them. */
    uid_t user;
    pid_t process;
    /* The parts of a notification. */
    size_t offset, length;
    uint64_t word;
} tollfree_region_event;

/* Makes importers' arrivals and departures events. Call it before exporting, so that none is missed. */
int tollfree_region_watch_importers(tollfree_region *region);
/* These take the place of tollfree_region_wait and _poll, which discard the events that they meet. A lost importer is
 * an event here, and no error. EINVAL unless the importers are watched. */
int tollfree_region_wait_event(tollfree_region *region, tollfree_region_event *event);
int tollfree_region_poll_event(tollfree_region *region, tollfree_region_event *event);

/* As tollfree_region_wait and _poll, with the sender too. */
int tollfree_region_wait_from(tollfree_region *region, tollfree_region_event *event);
int tollfree_region_poll_from(tollfree_region *region, tollfree_region_event *event);

/* Has one run of sends to these bytes land from `to` in `destination`, if the sender has imported that too. Free the
 * redirection before either region. */
typedef struct tollfree_redirection tollfree_redirection;
tollfree_redirection *tollfree_region_redirect(tollfree_region *region, size_t offset, size_t length,
                                               tollfree_region *destination, size_t to);
/* Ends it, and gives the part of those bytes that went to the destination. Both results are optional. */
int tollfree_redirection_finish(tollfree_redirection *redirection, size_t *offset, size_t *length);
/* Ends it, and copies the rest of this message, so that the destination has it all. */
int tollfree_redirection_gather(tollfree_redirection *redirection, size_t offset, size_t length);
int tollfree_redirection_free(tollfree_redirection *redirection);

tollfree_import *tollfree_import_open(const char *address);
int tollfree_import_free(tollfree_import *imported);
ssize_t tollfree_import_size(const tollfree_import *imported);
int tollfree_import_fetch(const tollfree_import *imported, size_t offset, void *buffer, size_t length);
/* EROFS if the region is TOLLFREE_READ. */
int tollfree_import_send(tollfree_import *imported, size_t offset, const void *bytes, size_t length);
/* Sends, with a notification that carries `word`. It waits while the exporter is far behind. */
int tollfree_import_notify(tollfree_import *imported, size_t offset, const void *bytes, size_t length, uint64_t word);

/* The same, started now and waited for later, so that round trips to another host overlap. They keep their order. The
 * bytes must stay in place until the transfer is freed, and only its wait says whether it has failed. */
typedef struct tollfree_transfer tollfree_transfer;
tollfree_transfer *tollfree_import_start_fetch(tollfree_import *imported, size_t offset, void *buffer, size_t length);
tollfree_transfer *tollfree_import_start_send(tollfree_import *imported, size_t offset, const void *bytes, size_t length);
tollfree_transfer *tollfree_import_start_notify(tollfree_import *imported, size_t offset, const void *bytes,
                                                size_t length, uint64_t word);
/* 1 if a wait would return at once, and otherwise 0. */
int tollfree_transfer_done(const tollfree_transfer *transfer);
int tollfree_transfer_wait(tollfree_transfer *transfer);
/* A send that is not over goes on from a copy, and a fetch is called off. */
int tollfree_transfer_free(tollfree_transfer *transfer);

/* RPC: calls between processes, written straight into mapped memory. Names and addresses are like those of regions. */

typedef struct tollfree_rpc_server tollfree_rpc_server;
typedef struct tollfree_rpc_request tollfree_rpc_request;
typedef struct tollfree_rpc_client tollfree_rpc_client;

/* The most bytes in a request or a reply (EMSGSIZE). */
#define TOLLFREE_RPC_MAX 261120

/* `rule` is optional. Without one, only this user may connect. */
tollfree_rpc_server *tollfree_rpc_bind(const char *name, tollfree_rule *rule, void *arg);
/* Calls that it has not answered fail with EPIPE. */
int tollfree_rpc_server_free(tollfree_rpc_server *server);
/* Waits for a request. Its bytes are a private copy with no alignment, and last until it is answered. */
tollfree_rpc_request *tollfree_rpc_receive(tollfree_rpc_server *server, const void **bytes, size_t *length);
/* The same, with EAGAIN in place of a wait. */
tollfree_rpc_request *tollfree_rpc_poll(tollfree_rpc_server *server, const void **bytes, size_t *length);
/* For an event loop: when this descriptor is readable, poll until EAGAIN. Never read or close it. */
int tollfree_rpc_server_fd(tollfree_rpc_server *server);
/* Gives a request's bytes again, and returns their length. */
ssize_t tollfree_rpc_bytes(const tollfree_rpc_request *request, const void **bytes);

/* `id` is the same for all requests of one client, and for no other's. The ids are as a rule sees them. */
typedef struct tollfree_peer {
    uint64_t id;
    uid_t user;
    pid_t process;
    int is_remote;
    int node; /* Which node of this job it claims to be, or -1. */
} tollfree_peer;
int tollfree_rpc_sender(const tollfree_rpc_request *request, tollfree_peer *peer);
/* Has later receives and polls call `left` for each client that calls from now on and then goes, after its last
 * request. `error` is as in a tollfree_region_event. EBUSY the second time. */
typedef void tollfree_left(const tollfree_peer *client, int error, void *arg);
int tollfree_rpc_watch_clients(tollfree_rpc_server *server, tollfree_left *left, void *arg);

/* These two answer without waiting. They free the request even if they fail, and its call then fails too. */
int tollfree_rpc_reply(tollfree_rpc_request *request, const void *bytes, size_t length);
int tollfree_rpc_fail(tollfree_rpc_request *request, const char *why);

tollfree_rpc_client *tollfree_rpc_connect(const char *address);
/* The same, but waits for as long as nobody has the name. */
tollfree_rpc_client *tollfree_rpc_connect_when_bound(const char *address);
int tollfree_rpc_client_free(tollfree_rpc_client *client);
/* Waits for the reply and returns its length. `*reply` has a NUL after its last byte; release it with free().
 * After tollfree_rpc_fail it gives EREMOTEIO, and tollfree_error() is the server's text. */
ssize_t tollfree_rpc_call(tollfree_rpc_client *client, const void *bytes, size_t length, void **reply);

/* A call in two steps. Starting waits only while the server is far behind, or gives EAGAIN there in the second form.
 * Free a pending call before its client. */
typedef struct tollfree_rpc_pending tollfree_rpc_pending;
tollfree_rpc_pending *tollfree_rpc_start(tollfree_rpc_client *client, const void *bytes, size_t length);
tollfree_rpc_pending *tollfree_rpc_try_start(tollfree_rpc_client *client, const void *bytes, size_t length);
/* 1 if a wait would return at once, and otherwise 0. */
int tollfree_rpc_pending_done(const tollfree_rpc_pending *pending);
ssize_t tollfree_rpc_pending_wait(tollfree_rpc_pending *pending, void **reply);
int tollfree_rpc_pending_free(tollfree_rpc_pending *pending);
/* For an event loop: when this descriptor is readable, poll once. Then ask which calls are done, and try again to start
 * those that found no room. The poll fails once the server has gone. */
int tollfree_rpc_client_fd(tollfree_rpc_client *client);
int tollfree_rpc_client_poll(tollfree_rpc_client *client);

/* Waiting for the first of several sources. Only the one that is chosen gives anything up. */

#define TOLLFREE_READABLE 1     /* `fd`, of any kind */
#define TOLLFREE_WRITABLE 2     /* the same */
#define TOLLFREE_CHANNEL 3      /* `value` gets what is received from `handle` */
#define TOLLFREE_REGION 4       /* `value` points to a tollfree_region_event, which gets a notification of `handle` */
#define TOLLFREE_REGION_EVENT 5 /* the same, for any event of a region whose importers are watched */
#define TOLLFREE_RPC_SERVER 6   /* `value` gets a request of `handle` */
#define TOLLFREE_RPC_PENDING 7  /* `handle` is done */

typedef struct tollfree_source {
    int kind, fd;
    void *handle, *value;
    /* In the one that is chosen: 0, or the errno that its own wait would have failed with. */
    int error;
} tollfree_source;

/* Returns the index of a source that is ready, at random if several are. ETIMEDOUT after this long, or never for -1. */
ssize_t tollfree_select(tollfree_source *sources, size_t count, int64_t nanoseconds);

#ifdef __cplusplus
}
#endif

#endif
