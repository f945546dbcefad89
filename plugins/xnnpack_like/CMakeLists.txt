# xnnpack_like's library with no Python: shared, for dlg_runtime_load_backend, and static, for dlg_runtime_add_backend.
cmake_minimum_required(VERSION 3.16)
project(xnnpack_like LANGUAGES C)
include(GNUInstallDirs)

file(READ native/flags.txt flags)
string(REGEX REPLACE "#[^\n]*" "" flags "${flags}")
separate_arguments(flags UNIX_COMMAND "${flags}")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.c)
add_library(xnnpack_like_objects OBJECT ${sources})
target_compile_options(xnnpack_like_objects PRIVATE ${flags} -fPIC)

add_library(xnnpack_like SHARED $<TARGET_OBJECTS:xnnpack_like_objects>)
add_library(xnnpack_like_static STATIC $<TARGET_OBJECTS:xnnpack_like_objects>)
set_target_properties(xnnpack_like_static PROPERTIES OUTPUT_NAME xnnpack_like)
target_link_libraries(xnnpack_like PRIVATE m)
target_link_libraries(xnnpack_like_static INTERFACE m)
install(TARGETS xnnpack_like xnnpack_like_static)
