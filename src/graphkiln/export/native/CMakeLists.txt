# Build the example here, or use add_subdirectory() and link kiln_MODEL::shared or kiln_MODEL::static.
cmake_minimum_required(VERSION 3.10)
project(kiln_MODEL C)

find_package(Threads REQUIRED)

add_library(kiln_MODEL::shared SHARED IMPORTED GLOBAL)
set_target_properties(kiln_MODEL::shared PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_SOURCE_DIR}/libkiln_MODEL.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}")

# The runtime's threads stay, so a plug-in that holds its code must never be unloaded.
add_library(kiln_MODEL::static STATIC IMPORTED GLOBAL)
set_target_properties(kiln_MODEL::static PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_SOURCE_DIR}/libkiln_MODEL.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}"
    INTERFACE_LINK_LIBRARIES "m;${CMAKE_THREAD_LIBS_INIT};-Wl,-z,nodelete")

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(example example.c)
    target_link_libraries(example kiln_MODEL::static)
endif()
