cmake_minimum_required(VERSION 3.18)
project(ortgrad LANGUAGES NONE)

if(NOT CMAKE_CXX_COMPILER)
  set(candidates c++ g++ clang++)
  if(NOT "$ENV{CXX}" STREQUAL "")
    get_filename_component(candidates "$ENV{CXX}" PROGRAM PROGRAM_ARGS ignored)
  endif()
  find_program(compiler NAMES ${candidates} "")
  if(NOT compiler)
    message(FATAL_ERROR " ortgrad needs a C++17 compiler, and none was found.\n"
                        " Install one with `apt install g++` or `dnf install gcc-c++`,\n"
                        " or name yours in the CXX environment variable.")
  endif()
endif()
enable_language(CXX)

if(NOT SKBUILD)
  set(SKBUILD_PROJECT_VERSION 0.0.0)
else()
  foreach(folder opset kernels graphs tools)
    if(NOT EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/../src/ortgrad/${folder}/__init__.py")
      message(FATAL_ERROR "src/ortgrad/${folder} must be a symbolic link to ${folder}/. "
                          "Clone again with `git clone -c core.symlinks=true`.")
    endif()
  endforeach()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories("${CMAKE_CURRENT_SOURCE_DIR}")
add_compile_options(-Wall -Wextra)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS problem/*.cc cpu/*.cc ort/*.cc)
file(GLOB_RECURSE ukernel_sources CONFIGURE_DEPENDS cpu/ukernels/*.cc)
list(REMOVE_ITEM sources ${ukernel_sources})

add_library(ortgrad SHARED ${sources})
target_compile_definitions(ortgrad PRIVATE ORTGRAD_VERSION="${SKBUILD_PROJECT_VERSION}")
# Resize coordinates must round after every step, so nothing here may fuse into an FMA.
target_compile_options(ortgrad PRIVATE -ffp-contract=off)
# nodelete: ORT unloads the library with its SessionOptions, but operators must outlive sessions.
target_link_options(ortgrad PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:-z,nodelete")

# Compiles the microkernels for an instruction set whose vectors hold `lanes` floats. The GEMM tile
# has `mr` rows of `nr_vectors` vectors. The remaining arguments are compiler flags.
function(add_instruction_set name lanes mr nr_vectors)
  add_library(simd_${name} OBJECT ${ukernel_sources})
  target_compile_definitions(simd_${name} PRIVATE ORTGRAD_ISA=${name} ORTGRAD_LANES=${lanes}
    ORTGRAD_MR=${mr} ORTGRAD_NR_VECTORS=${nr_vectors})
  target_compile_options(simd_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(ortgrad PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(baseline 4 4 2)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 8 6 2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 16 6 4
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 4 6 4 -DORTGRAD_NEON)
endif()

install(TARGETS ortgrad LIBRARY DESTINATION ortgrad)
