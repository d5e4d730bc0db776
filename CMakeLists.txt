# Compiles the Triton kernels ahead of time, with no GPU. Installing fastrec does not need this.
#   cmake -B build && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(fastrec LANGUAGES NONE)

set(FASTREC_ARCHITECTURES sm_80 sm_89 sm_90 gfx942 CACHE STRING "GPU architectures to compile for")

# The active environment's Python, or else that of .venv. It needs fastrec's dependencies, and Triton.
if(NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${PROJECT_SOURCE_DIR}/.venv")
  set(ENV{VIRTUAL_ENV} "${PROJECT_SOURCE_DIR}/.venv")
endif()
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(compiler "${CMAKE_COMMAND}" -E env --unset=TRITON_INTERPRET
    "PYTHONPATH=${PROJECT_SOURCE_DIR}:${PROJECT_SOURCE_DIR}/kernels"
    "${Python3_EXECUTABLE}" -m fastrec.checking.ahead_of_time)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS kernels/*.py fastrec/nn/*.py fastrec/checking/*.py)

enable_testing()
foreach(arch IN LISTS FASTREC_ARCHITECTURES)
  set(folder "${PROJECT_BINARY_DIR}/${arch}")
  add_custom_command(
    OUTPUT "${folder}/resources.json" "${folder}/resources.md"
    COMMAND "${CMAKE_COMMAND}" -E rm -rf "${folder}"
    COMMAND ${compiler} compile ${arch} "${folder}"
    DEPENDS ${sources}
    COMMENT "Compiling the kernels for ${arch}"
    VERBATIM)
  add_custom_target(${arch} ALL DEPENDS "${folder}/resources.json")
  add_test(NAME ${arch} COMMAND ${compiler} judge "${folder}")
endforeach()
