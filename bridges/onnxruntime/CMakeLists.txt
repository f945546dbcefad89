# The execution provider with no Python: one shared library, with the C runtime linked in.
cmake_minimum_required(VERSION 3.16)
project(delegate_onnxruntime LANGUAGES C)
include(GNUInstallDirs)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ONNXRUNTIME_INCLUDE "$ENV{ONNXRUNTIME_INCLUDE}" CACHE PATH "The folder of onnxruntime_c_api.h, from 1.24 or later")
if(NOT EXISTS "${ONNXRUNTIME_INCLUDE}/onnxruntime_ep_c_api.h")
  message(FATAL_ERROR "Set -DONNXRUNTIME_INCLUDE to the folder of onnxruntime_ep_c_api.h, from ONNX Runtime 1.24 or "
                      "later. Its release archives have it, and so does conda-forge's onnxruntime-cpp.")
endif()

if(NOT TARGET delegate::delegate_static)
  if(EXISTS ${PROJECT_SOURCE_DIR}/../../runtime/CMakeLists.txt)
    add_subdirectory(../../runtime runtime EXCLUDE_FROM_ALL)
  else()
    find_package(delegate 0.2 REQUIRED)
  endif()
endif()

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(delegate_onnxruntime SHARED ${sources})
set_target_properties(delegate_onnxruntime PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden)
target_include_directories(delegate_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_compile_options(delegate_onnxruntime PRIVATE -Wall -Wextra -Wno-unused-parameter)
target_link_libraries(delegate_onnxruntime PRIVATE delegate::delegate_static -pthread)
target_link_options(delegate_onnxruntime PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/native/exports.map)
install(TARGETS delegate_onnxruntime)
