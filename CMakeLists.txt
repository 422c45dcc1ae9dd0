cmake_minimum_required(VERSION 3.20)
project(nf4fuse LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)

# NO_EXTRAS turns link-time optimisation off: it would mix code of different instruction sets.
pybind11_add_module(_C NO_EXTRAS
  csrc/attention.cpp csrc/bindings.cpp csrc/block.cpp csrc/dispatch.cpp csrc/packer.cpp
  csrc/projection.cpp csrc/isa/scalar.cpp)
target_include_directories(_C PRIVATE csrc)

# Every fused multiply-add is written out, so that all instruction sets give the same bits.
# Without traps, the compiler may vectorise loops that choose between two float results.
target_compile_options(_C PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math
  -fno-math-errno -flax-vector-conversions)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_C PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  target_compile_definitions(_C PRIVATE NF4FUSE_X86)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mprefer-vector-width=512")
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: the CPU kernels will run on one thread")
endif()
