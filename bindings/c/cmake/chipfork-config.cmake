# find_package(chipfork) defines the target chipfork::chipfork.
# Paths are found from this file's own, so the installation can be moved.
if(NOT TARGET chipfork::chipfork)
    # The real path, since /lib may be a link to /usr/lib.
    get_filename_component(_chipfork_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
    get_filename_component(_chipfork_prefix "${_chipfork_prefix}/../../.." ABSOLUTE)
    add_library(chipfork::chipfork SHARED IMPORTED)
    set_target_properties(chipfork::chipfork PROPERTIES
        IMPORTED_LOCATION "${_chipfork_prefix}/lib/libchipfork.so.0"
        IMPORTED_SONAME libchipfork.so.0
        INTERFACE_INCLUDE_DIRECTORIES "${_chipfork_prefix}/include")
    unset(_chipfork_prefix)
endif()
