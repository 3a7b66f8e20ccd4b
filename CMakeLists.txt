cmake_minimum_required(VERSION 3.24)
project(thinwire VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Compressed collectives for training over slow links")

option(THINWIRE_PYTHON "Build the Python extension" OFF)
option(THINWIRE_MPI "Build the MPI engine, if MPI is installed" ON)
option(THINWIRE_CUDA "Build the CUDA kernels, if nvcc is installed" ON)
option(THINWIRE_TESTS "Build the C++ tests and examples" OFF)
option(THINWIRE_WERROR "Treat compiler warnings as errors" OFF)
set(THINWIRE_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

function(thinwire_warnings target)
  set(flags -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${THINWIRE_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

function(thinwire_asio target scope)
  target_include_directories(${target} SYSTEM ${scope} ${ASIO_INCLUDE_DIR})
  # Asio 1.22 detects these features wrongly. Its choice of allocator depends on include order, so
  # files disagree, and it misdetects coroutine support in Clang 14.
  target_compile_definitions(${target} ${scope} ASIO_STANDALONE ASIO_DISABLE_STD_ALIGNED_ALLOC
                             ASIO_HAS_CO_AWAIT ASIO_HAS_STD_COROUTINE)
endfunction()

# Clang 14 cannot assemble a coroutine with -fsanitize=function, so turn that check off.
function(thinwire_coroutines)
  if(THINWIRE_SANITIZE MATCHES undefined AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -fno-sanitize=function)
  endif()
endfunction()

if(THINWIRE_SANITIZE)
  add_compile_options(-fsanitize=${THINWIRE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${THINWIRE_SANITIZE})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(transport/mpi|codec/gpu/cuda)/")
file(GLOB coroutines src/transport/tcp/*.cpp)
thinwire_coroutines(${coroutines})
add_library(thinwire ${sources})
add_library(thinwire::thinwire ALIAS thinwire)
thinwire_warnings(thinwire)
target_compile_features(thinwire PUBLIC cxx_std_20)
target_include_directories(thinwire
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
thinwire_asio(thinwire PRIVATE)
target_include_directories(thinwire SYSTEM PRIVATE ${JSON_INCLUDE_DIR} ${UTFCPP_INCLUDE_DIR})
set_source_files_properties(src/core/version.cpp PROPERTIES
  COMPILE_DEFINITIONS THINWIRE_VERSION="${PROJECT_VERSION}")
# Every rank must compute the same bits, so the compiler may neither fuse nor reorder arithmetic.
set(pinned_arithmetic -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_compile_options(thinwire PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${pinned_arithmetic}>")
target_link_libraries(thinwire PRIVATE hwy::hwy OpenSSL::SSL Threads::Threads)
if(MPI_CXX_FOUND)
  target_sources(thinwire PRIVATE src/transport/mpi/engine.cpp)
  target_link_libraries(thinwire PRIVATE MPI::MPI_CXX)
else()
  target_sources(thinwire PRIVATE src/transport/mpi/absent.cpp)
endif()

include(cmake/cuda.cmake)

if(THINWIRE_TESTS)
  add_subdirectory(tests/emulator)
endif()
if(THINWIRE_PYTHON)
  add_subdirectory(python)
endif()
if(THINWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(examples/cpp)
endif()
include(cmake/install.cmake)
