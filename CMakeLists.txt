cmake_minimum_required(VERSION 3.20)
project(nf4fuse LANGUAGES CXX)
option(NF4FUSE_SAME_BITS "Build tests/native/same_bits.cpp in place of the Python module" OFF)

if(MSVC)
  message(FATAL_ERROR "nf4fuse needs GCC or Clang, for their vector types; got MSVC")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

add_library(ops OBJECT
  csrc/arena.cpp csrc/attention.cpp csrc/backward.cpp csrc/delta_net.cpp csrc/dispatch.cpp
  csrc/experts.cpp csrc/experts_backward.cpp csrc/packer.cpp csrc/program.cpp csrc/projection.cpp
  csrc/quantizer.cpp csrc/sampler.cpp csrc/screen.cpp csrc/team.cpp
  csrc/isa/avx2.cpp csrc/isa/avx512.cpp csrc/isa/avx512bw.cpp csrc/isa/neon.cpp csrc/isa/scalar.cpp)
set_target_properties(ops PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(ops PUBLIC csrc)
find_package(Threads REQUIRED)
target_link_libraries(ops PUBLIC Threads::Threads)

# Every fused multiply-add is written out, so that all instruction sets give the same bits.
# Without traps, the compiler may vectorise loops that choose between two float results.
target_compile_options(ops PUBLIC -Wall -Wextra -ffp-contract=off -fno-trapping-math
  -fno-math-errno -flax-vector-conversions)

# The compiler is asked, since the machine's own processor says nothing about a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86)
if(IS_X86)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  set_source_files_properties(csrc/isa/avx512bw.cpp PROPERTIES COMPILE_OPTIONS "${AVX512}")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${AVX512};-mavx512vnni")
endif()

if(NF4FUSE_SAME_BITS)
  add_executable(same_bits tests/native/same_bits.cpp)
  target_link_libraries(same_bits PRIVATE ops)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  # NO_EXTRAS turns link-time optimisation off: it would mix code of different instruction sets.
  pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
  target_link_libraries(_C PRIVATE ops)
endif()
