cmake_minimum_required(VERSION 3.19)
project(user C)

# Only in CMAKE_PREFIX_PATH, since this machine may have another installation.
set(only_there PATHS ${CMAKE_PREFIX_PATH} NO_DEFAULT_PATH)

foreach(unmet "99" "0.0.1;EXACT" "0.0.1...0.0.9" "0.0.1...<${VERSION}")
    find_package(chipfork ${unmet} QUIET ${only_there})
    if(chipfork_FOUND)
        message(FATAL_ERROR "${chipfork_VERSION} was taken for ${unmet}")
    endif()
endforeach()
foreach(met "" "0.0.1" "${VERSION};EXACT" "0.0.1...${VERSION}")
    find_package(chipfork ${met} REQUIRED ${only_there})
endforeach()

add_executable(scale ../../../examples/scale.c version.c)
target_link_libraries(scale PRIVATE chipfork::chipfork)
target_compile_definitions(scale PRIVATE
    MAJOR=${chipfork_VERSION_MAJOR} MINOR=${chipfork_VERSION_MINOR} PATCH=${chipfork_VERSION_PATCH})
