// An init hook and its destructor that workers load by name. This file is frozen: never edit it.
#include <stdio.h>

#include "chipfork.h"

chipfork_status plugin_init(const chipfork_worker_info *worker, const void *config, size_t bytes,
                            void **state) {
    *state = "the plugin's state";
    return CHIPFORK_OK;
}

void plugin_destroy(void *state) { fprintf(stderr, "destroyed %s\n", (const char *)state); }
