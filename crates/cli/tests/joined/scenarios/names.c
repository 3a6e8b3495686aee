/* Name look-ups that need no name server. */
#include "stage.h"

#include <arpa/inet.h>
#include <netdb.h>

/* A look-up may leave anything in errno. */
static int look_up(const char *host, const char *service, int flags, struct addrinfo **found)
{
    struct addrinfo hints = {.ai_flags = flags, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    int status = getaddrinfo(host, service, &hints, found);
    errno = UNTOUCHED;
    return status;
}

static void note_and_free(struct addrinfo *found)
{
    for (struct addrinfo *entry = found; entry; entry = entry->ai_next) {
        struct sockaddr_in *address = (struct sockaddr_in *)entry->ai_addr;
        note("%s, port %d", inet_ntoa(address->sin_addr), ntohs(address->sin_port));
    }
    freeaddrinfo(found);
}

static void local_names_are_found(void)
{
    struct addrinfo *found = NULL;
    WAITS(look_up("localhost", "80", 0, &found));
    note_and_free(found);
    SEE(look_up("127.0.0.9", "81", AI_NUMERICHOST, &found));
    note_and_free(found);
    SEE(look_up(NULL, "82", AI_PASSIVE, &found));
    note_and_free(found);
}

static void wrong_requests_name_their_fault(void)
{
    struct addrinfo *found;
    SEE(look_up("localhost", "80", AI_NUMERICHOST, &found));
    SEE(look_up("localhost", "no-such-service", 0, &found));
    SEE(look_up(NULL, NULL, 0, &found));
    SEE(look_up("localhost", "80", -1, &found));
}

static void an_address_is_spelled(void)
{
    char host[64], service[16];
    struct sockaddr_in address = {AF_INET, htons(83), {htonl(INADDR_LOOPBACK)}, {0}};
    int flags = NI_NUMERICHOST | NI_NUMERICSERV;
    SEE(getnameinfo((struct sockaddr *)&address, sizeof address, host, sizeof host, service, sizeof service, flags));
    note("%s, port %s", host, service);
}

const struct scenario scenarios[] = {
    ONCE(local_names_are_found),
    ONCE(wrong_requests_name_their_fault),
    ONCE(an_address_is_spelled),
    {0},
};
