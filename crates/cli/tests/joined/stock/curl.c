/* 100 fibers on one thread, each with a libcurl easy handle. Each line of input asks for a round of work.
 *
 *     curl URL
 *
 * The server's files are named by number, and must be the same as those in the current folder. It must be stopped at
 * the start of each round, until this program says that all are waiting.
 */
#include <curl/curl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <fcntl.h>

#include "../actors.h"

enum { FIBERS_AT_WORK = 100, TURNS = 40, FILES = 20 };

struct bytes {
    const char *data;
    size_t size;
};

static const char *site;
static struct bytes files[FILES];
static CURL *handles[FIBERS_AT_WORK];
static int transferring;

static struct bytes map(int number)
{
    char name[16];
    struct stat status;
    snprintf(name, sizeof name, "%d", number);
    int file = open(name, O_RDONLY);
    MUST(fstat(file, &status) == 0);
    return (struct bytes){mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0), status.st_size};
}

static size_t compare(char *data, size_t one, size_t size, void *argument)
{
    struct bytes *rest = argument;
    MUST(size <= rest->size && memcmp(data, rest->data, size) == 0);
    *rest = (struct bytes){rest->data + size, rest->size - size};
    return size;
}

static void download(long index)
{
    for (int turn = 0; turn < TURNS; turn++) {
        char url[128];
        int number = (index + turn) % FILES;
        struct bytes rest = files[number];
        snprintf(url, sizeof url, "%s%d", site, number);
        curl_easy_setopt(handles[index], CURLOPT_URL, url);
        curl_easy_setopt(handles[index], CURLOPT_WRITEDATA, &rest);
        transferring++;
        MUST(curl_easy_perform(handles[index]) == CURLE_OK && rest.size == 0);
        transferring--;
    }
}

static void report_overlap(void)
{
    while (transferring < FIBERS_AT_WORK)
        usleep(1000);
    puts("all are waiting");
}

static void obey(void)
{
    while (getchar() != EOF) {
        together(FIBERS_AT_WORK, download, report_overlap);
        puts("all waited at once, and every answer was right");
    }
}

int main(int count, char **arguments)
{
    MUST(count == 2 && curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
    site = arguments[1];
    for (int number = 0; number < FILES; number++)
        files[number] = map(number);
    for (int index = 0; index < FIBERS_AT_WORK; index++) {
        MUST((handles[index] = curl_easy_init()));
        curl_easy_setopt(handles[index], CURLOPT_PROXY, "");
        curl_easy_setopt(handles[index], CURLOPT_NOSIGNAL, 1L);
        curl_easy_setopt(handles[index], CURLOPT_WRITEFUNCTION, compare);
    }
    setlinebuf(stdout);
    perform(obey);
}
