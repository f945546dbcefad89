# The ExecuTorch backend as a static library, for a program with no Python. See docs/executorch.md.
cmake_minimum_required(VERSION 3.19)
project(delegate_executorch VERSION 0.2.0 LANGUAGES CXX)

if(NOT TARGET delegate::delegate_static)
  find_package(delegate 0.2 REQUIRED)
endif()
if(NOT TARGET executorch::runtime AND NOT TARGET executorch_core)
  find_package(executorch REQUIRED)
endif()
if(TARGET executorch::runtime) # from a wheel
  set(host executorch::runtime)
elseif(TARGET executorch_core) # from source
  set(host executorch_core)
else()
  message(FATAL_ERROR "This ExecuTorch has no C++ runtime to link to. Build it from source, or use a wheel of 1.6 or later.")
endif()

add_library(delegate_executorch STATIC delegate_executorch/native/backend.cpp)
add_library(delegate::executorch ALIAS delegate_executorch)
set_target_properties(delegate_executorch PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(delegate_executorch PUBLIC cxx_std_17)
target_include_directories(delegate_executorch PUBLIC delegate_executorch/native)
target_link_libraries(delegate_executorch PUBLIC delegate::delegate_static ${host})
