/* 1,000 fibers on one thread, each with a blocking hiredis connection. Each line of input asks for a round of work.
 *
 *     redis PORT
 */
#include <hiredis/hiredis.h>
#include <sys/resource.h>

#include "../actors.h"

enum { FIBERS_AT_WORK = 1000, TURNS = 25 };

static int port, rounds;
static redisContext *connections[FIBERS_AT_WORK], *monitor;

static redisContext *dial(void)
{
    redisContext *connection = redisConnect("localhost", port);
    MUST(connection && !connection->err);
    return connection;
}

static redisReply *expect(int type, redisReply *reply)
{
    MUST(reply && reply->type == type);
    return reply;
}

static void open_connection(long index)
{
    connections[index] = dial();
}

static void store_and_fetch(long index)
{
    char value[300];
    for (int turn = 0; turn < TURNS; turn++) {
        snprintf(value, sizeof value, "%ld:%0*d", index, (int)(index + turn) % 280, rounds * TURNS + turn);
        freeReplyObject(expect(REDIS_REPLY_STATUS, redisCommand(connections[index], "SET key:%ld %s", index, value)));
        redisReply *reply = expect(REDIS_REPLY_STRING, redisCommand(connections[index], "GET key:%ld", index));
        MUST(strcmp(reply->str, value) == 0);
        freeReplyObject(reply);
    }
}

static void await_ticket(long index)
{
    redisReply *reply = expect(REDIS_REPLY_ARRAY, redisCommand(connections[index], "BLPOP tickets:%ld 0", index));
    MUST(atol(reply->element[1]->str) == index);
    freeReplyObject(reply);
}

static int blocked_clients(void)
{
    redisReply *reply = expect(REDIS_REPLY_STRING, redisCommand(monitor, "INFO clients"));
    int count = atoi(strchr(strstr(reply->str, "blocked_clients:"), ':') + 1);
    freeReplyObject(reply);
    return count;
}

/* No fiber is answered before Redis has seen all of them waiting. */
static void hand_out_tickets(void)
{
    while (blocked_clients() < FIBERS_AT_WORK)
        usleep(1000);
    for (int index = 0; index < FIBERS_AT_WORK; index++)
        freeReplyObject(expect(REDIS_REPLY_INTEGER, redisCommand(monitor, "RPUSH tickets:%d %d", index, index)));
}

static void obey(void)
{
    monitor = dial();
    together(FIBERS_AT_WORK, open_connection, NULL);
    for (; getchar() != EOF; rounds++) {
        together(FIBERS_AT_WORK, store_and_fetch, NULL);
        together(FIBERS_AT_WORK, await_ticket, hand_out_tickets);
        puts("all waited at once, and every answer was right");
    }
}

int main(int count, char **arguments)
{
    struct rlimit limit;
    MUST(count == 2 && getrlimit(RLIMIT_NOFILE, &limit) == 0);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
    port = atoi(arguments[1]);
    setlinebuf(stdout);
    perform(obey);
}
