/* A library whose functions a Rust program calls on its own fibers. */

#define main unused_main
#include "servers.c"
#undef main

static tollfree_channel *words;

/* Each of these waits for what only a sibling can do. */
void produce(void) {
    OK(tollfree_channel_send(words, "one"));
    OK(tollfree_channel_send(words, "two"));
    CHECK(!tollfree_redirect(TOLLFREE_ALL) && write(pipe_ends[1], "x", 1) == 1);
}

void consume(void) {
    void *word;
    char byte;
    CHECK(!pipe(pipe_ends) && (words = tollfree_channel_new(1)) && !tollfree_set_name("consumer"));
    CHECK(!tollfree_channel_receive(words, &word) && !strcmp(word, "one"));
    CHECK(!tollfree_channel_receive(words, &word) && !strcmp(word, "two"));
    CHECK(!tollfree_redirect(TOLLFREE_ALL) && read(pipe_ends[0], &byte, 1) == 1 && !tollfree_redirect(0));
    CHECK(!tollfree_blocking(own_thread, NULL, &word) && word != own_thread(NULL));
    on_a_fiber(0, NULL);
}

void expect_cancellation(void) {
    until_cancelled(NULL);
    OK(tollfree_shielded(sleep_briefly, NULL, NULL));
}

void expect_deadline(void) {
    FAILS(tollfree_sleep(FOR_EVER), ETIMEDOUT, "");
}
