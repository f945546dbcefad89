cmake_minimum_required(VERSION 3.28)
project(app LANGUAGES C CXX)

find_package(executorch REQUIRED)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall$<SEMICOLON>-Wextra$<SEMICOLON>-Werror>)
add_subdirectory(../../../../runtime runtime EXCLUDE_FROM_ALL)
add_subdirectory(../.. bridge)
add_executable(app app.cpp)
target_link_libraries(app delegate::executorch executorch::kernels_optimized)
