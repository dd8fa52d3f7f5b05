// The supervisor of a program that does not call chipfork_main. The library runs this with its own
// path, and checks in chipfork_main that the very same file was loaded.
#include <dlfcn.h>
#include <stdio.h>

// Tells the application that its library could not be had.
enum { OTHER_BUILD_STATUS = 78 };

int main(int argc, char **argv) {
    if (argc == 2) {
        // Global, so that kernels' libraries need not be linked to it.
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
        void (*chipfork_main)(void) = NULL;
        if (library) *(void **)&chipfork_main = dlsym(library, "chipfork_main");
        if (!chipfork_main) {
            fprintf(stderr, "chipfork supervisor: %s\n", dlerror());
            return OTHER_BUILD_STATUS;
        }
        chipfork_main();
    }
    fputs("chipfork supervisor: only libchipfork runs this program\n", stderr);
    return 2;
}
