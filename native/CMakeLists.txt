cmake_minimum_required(VERSION 3.18)
project(shardserve_native LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "shardserve runs on Linux only: its shards meet through futexes and memfd.")
endif()

find_package(Python COMPONENTS Interpreter REQUIRED)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_STRIP_TRAILING_WHITESPACE
  OUTPUT_VARIABLE tvm_ffi_ROOT)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(shardserve_native SHARED collectives.cc sampler.cc thread_pool.cc)
# The sampler decides the bits of logprobs, so system_fingerprint covers its source.
file(SHA256 "${CMAKE_CURRENT_SOURCE_DIR}/sampler.cc" sampler_digest)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sampler.cc)
target_compile_definitions(shardserve_native PRIVATE SAMPLER_DIGEST="${sampler_digest}")
# GCC would otherwise fuse multiplications and additions on Arm, and not on x86.
target_compile_options(shardserve_native PRIVATE -Wall -ffp-contract=off)
target_link_libraries(shardserve_native PRIVATE tvm_ffi::header tvm_ffi::shared Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS shardserve_native DESTINATION engine_worker)
