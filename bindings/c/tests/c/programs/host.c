// Knows nothing of chipfork, and loads a plugin: host LIBRARY [supervised [supervise]].
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!plugin) return fprintf(stderr, "%s\n", dlerror()), 1;
    if (argc == 4) ((void (*)(void))dlsym(plugin, "plugin_supervise"))();
    puts("main");
    fflush(stdout);
    ((void (*)(bool))dlsym(plugin, "plugin_run"))(argc == 3);
}
