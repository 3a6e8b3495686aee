// A fiber that waits in std::call_once runs its own callable if a sibling's parks and then throws.

#include <mutex>

#include "check.h"

static std::once_flag flag;
static long begun, finished;

static void *attempt(void *index) {
    try {
        std::call_once(flag, [index] {
            CHECK(!finished);
            begun |= 1 << (long)index;
            OK(usleep(1000));
            if (begun != 7)
                throw index;
            finished++;
        });
    } catch (void *thrower) {
        CHECK(thrower == index);
    }
    return nullptr;
}

int main() {
    alarm(60);
    auto first = [](size_t, void *) {
        tollfree_fiber *fibers[3];
        for (long index = 0; index < 3; index++)
            fibers[index] = tollfree_spawn(attempt, (void *)index);
        for (auto fiber : fibers)
            OK(tollfree_join(fiber, nullptr));
    };
    tollfree_group *group = tollfree_group_new();
    OK(tollfree_group_set(group, "redirect", "sleeps") || tollfree_group_run(group, first, nullptr));
    CHECK(finished == 1);
}
