#include <chipfork.h>

#if CHIPFORK_VERSION_MAJOR != MAJOR || CHIPFORK_VERSION_MINOR != MINOR || CHIPFORK_VERSION_PATCH != PATCH
#error "the header and the package have different versions"
#endif
