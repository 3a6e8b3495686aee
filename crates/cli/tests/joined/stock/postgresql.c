/* 50 fibers on one thread, each with a blocking libpq connection. Each line of input asks for a round of work.
 *
 *     postgresql CONNINFO
 */
#include <libpq-fe.h>

#include "../actors.h"

enum { FIBERS_AT_WORK = 50, TURNS = 40 };

static const char *settings;
static PGconn *connections[FIBERS_AT_WORK], *monitor;

static PGconn *dial(void)
{
    PGconn *connection = PQconnectdb(settings);
    fputs(PQerrorMessage(connection), stderr);
    MUST(PQstatus(connection) == CONNECTION_OK);
    return connection;
}

static long number_from(PGconn *connection, const char *query)
{
    PGresult *result = PQexec(connection, query);
    fputs(PQresultErrorMessage(result), stderr);
    MUST(PQresultStatus(result) == PGRES_TUPLES_OK && PQntuples(result) == 1);
    long number = atol(PQgetvalue(result, 0, 0));
    PQclear(result);
    return number;
}

static void open_connection(long index)
{
    connections[index] = dial();
}

static void calculate(long index)
{
    char query[64];
    for (int turn = 0; turn < TURNS; turn++) {
        snprintf(query, sizeof query, "SELECT %ld * 1000 + %d", index, turn);
        MUST(number_from(connections[index], query) == index * 1000 + turn);
    }
    MUST(number_from(connections[index], "SELECT 7, pg_sleep(0.02)") == 7);
}

static void sleep_until_cancelled(long index)
{
    PGresult *result = PQexec(connections[index], "SELECT pg_sleep(3600)");
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE), *query_cancelled = "57014";
    MUST(state && strcmp(state, query_cancelled) == 0);
    PQclear(result);
}

#define SLEEPERS "FROM pg_stat_activity WHERE wait_event = 'PgSleep'"

/* No sleep ends before the server has seen all of them overlap. */
static void wake_the_sleepers(void)
{
    while (number_from(monitor, "SELECT count(*) " SLEEPERS) < FIBERS_AT_WORK)
        usleep(1000);
    MUST(number_from(monitor, "SELECT count(pg_cancel_backend(pid)) " SLEEPERS) == FIBERS_AT_WORK);
}

static void obey(void)
{
    monitor = dial();
    together(FIBERS_AT_WORK, open_connection, NULL);
    while (getchar() != EOF) {
        together(FIBERS_AT_WORK, calculate, NULL);
        together(FIBERS_AT_WORK, sleep_until_cancelled, wake_the_sleepers);
        puts("all waited at once, and every answer was right");
    }
}

int main(int count, char **arguments)
{
    MUST(count == 2);
    settings = arguments[1];
    setlinebuf(stdout);
    perform(obey);
}
