// C++ links with the library, and catches exceptions on a fiber. With an argument, it lets one escape.

#include <cstdio>
#include <stdexcept>

#include <tollfree.h>

int main(int argc, char **) {
    auto first = [](size_t, void *escapes) {
        try {
            tollfree_sleep(1000);
            throw std::runtime_error("caught");
        } catch (const std::exception &error) {
            if (*static_cast<bool *>(escapes))
                throw;
            std::puts(error.what());
        }
    };
    bool escapes = argc > 1;
    return tollfree_group_run(tollfree_group_new(), first, &escapes);
}
