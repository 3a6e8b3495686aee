/* Reaches the library only through another one, whose `inner_main` it calls. That one is linked, or else named. */

#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int (*inner_main)(void);
    void *library = dlopen(argc > 1 ? argv[1] : NULL, RTLD_NOW);
    if (!library || !(*(void **)&inner_main = dlsym(library, "inner_main"))) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    return inner_main();
}
