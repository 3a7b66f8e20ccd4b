# Builds the CUDA kernels if nvcc is available. The CUDA runtime is linked statically, and looks for
# a driver only when a tensor is on a device.

if(THINWIRE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(THINWIRE_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Later cards compile the last one's PTX")
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 QUIET)
endif()
if(NOT THINWIRE_CUDA OR NOT CUDAToolkit_FOUND)
  message(STATUS "Building without the CUDA kernels, which need nvcc 12.5 or later")
  target_sources(thinwire PRIVATE src/codec/gpu/cuda/absent.cpp)
  return()
endif()

set(thinwire_has_cuda ON)
add_library(thinwire_cuda OBJECT src/codec/gpu/cuda/runtime.cu)
set_target_properties(thinwire_cuda PROPERTIES CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
target_compile_options(thinwire_cuda PRIVATE -std=c++20)  # Debian 12's CMake ignores CUDA_STANDARD 20.
target_include_directories(thinwire_cuda PRIVATE include src)
# As on the CPU, the compiler must not fuse operations, flush denormals or approximate.
target_compile_options(thinwire_cuda PRIVATE --expt-relaxed-constexpr --fmad=false --ftz=false
                       --prec-div=true --prec-sqrt=true -Xptxas=--warn-on-spills
                       $<$<BOOL:${THINWIRE_WERROR}>:--Werror=all-warnings>)
target_sources(thinwire PRIVATE $<TARGET_OBJECTS:thinwire_cuda>)
# The thinwire target was created before CMAKE_CUDA_ARCHITECTURES was set.
set_target_properties(thinwire PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_link_libraries(thinwire PRIVATE CUDA::cudart_static)
