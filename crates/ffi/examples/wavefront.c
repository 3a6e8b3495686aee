/* The edit distance between two texts, on two clients. Rows are dealt to them in turn, and each row follows the one
 * above it across the table, as a counter allows. The sequential mode runs the same code, and must agree. */

#include <stdio.h>
#include <stdlib.h>

#include <tollfree.h>

enum { LENGTH = 512, STRIP = 64 };

static char across[LENGTH], down[LENGTH];
static int table[LENGTH + 1][LENGTH + 1];
/* How many columns of each row are filled in. */
static tollfree_counter *filled[LENGTH + 1];

static int least(int one, int other) {
    return one < other ? one : other;
}

static int fill_row(size_t row) {
    table[row][0] = (int)row;
    for (size_t end = STRIP; end <= LENGTH; end += STRIP) {
        if (row > 0 && tollfree_counter_wait(filled[row - 1], end) < 0)
            return -1;
        for (size_t column = end - STRIP + 1; column <= end; column++) {
            if (row == 0) {
                table[0][column] = (int)column;
                continue;
            }
            int replace = table[row - 1][column - 1] + (down[row - 1] != across[column - 1]);
            table[row][column] = least(replace, least(table[row - 1][column], table[row][column - 1]) + 1);
        }
        if (tollfree_counter_add(filled[row], STRIP) < 0)
            return -1;
    }
    return 0;
}

/* With chunks of one, `end` is the next row. If a row fails, the loop cancels the waits of the others. */
static int fill_chunk(size_t begin, size_t end, void *arg) {
    (void)end, (void)arg;
    return fill_row(begin);
}

static int measure(void *distance) {
    for (int row = 0; row <= LENGTH; row++)
        filled[row] = tollfree_counter_new();
    int outcome = tollfree_parallel_for(LENGTH + 1, TOLLFREE_CYCLIC, 1, fill_chunk, NULL);
    for (int row = 0; row <= LENGTH; row++)
        tollfree_counter_free(filled[row]);
    *(int *)distance = table[LENGTH][LENGTH];
    return outcome;
}

static int write_text(void *text) {
    for (int i = 0; i < LENGTH; i++)
        ((char *)text)[i] = text == down && i % 10 == 0 ? '?' : (char)('a' + i * i % 23);
    return 0;
}

static int write_both(tollfree_scope *scope, void *arg) {
    (void)arg;
    return tollfree_scope_spawn(scope, write_text, across) < 0 ? -1 : tollfree_scope_spawn(scope, write_text, down);
}

static void check(int outcome) {
    if (outcome < 0) {
        fprintf(stderr, "wavefront: %s\n", tollfree_error());
        exit(1);
    }
}

/* Client 1 has nothing of its own to do, and stays for the loop. */
static void first(size_t client, void *arg) {
    if (client == 0) {
        int parallel, sequential;
        check(tollfree_scope_run(write_both, arg));
        check(measure(&parallel));
        check(tollfree_sequentially(measure, &sequential));
        printf("%d edits in parallel, and %d in sequence\n", parallel, sequential);
    }
}

int main(void) {
    tollfree_group *group = tollfree_group_new();
    check(tollfree_group_set(group, "clients", "2"));
    check(tollfree_group_run(group, first, NULL));
    return tollfree_group_free(group);
}
