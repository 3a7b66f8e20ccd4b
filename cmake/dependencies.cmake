# Finds each dependency on the system, or else downloads a pinned release.

include(FetchContent)

# Downloads the archive here, because FetchContent's error would not say which package to install.
function(thinwire_download name url package)
  set(archive ${CMAKE_BINARY_DIR}/_deps/${name}.tar.gz)
  if(NOT EXISTS ${archive})
    message(STATUS "${name} is not installed: downloading ${url}")
    file(DOWNLOAD ${url} ${archive}.part STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(GET status 0 failed)
    if(failed)
      message(FATAL_ERROR "Thinwire needs ${name}, which is not installed and could not be "
                          "downloaded (${status}). On Debian or Ubuntu: apt install ${package}")
    endif()
    file(RENAME ${archive}.part ${archive})
  endif()
  FetchContent_Declare(${name} URL ${archive} DOWNLOAD_EXTRACT_TIMESTAMP OFF ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Sets `variable` to the include directory of a header-only library. `folder` is that directory
# inside the release archive. No target is created, so the installed package does not depend on the
# library.
function(thinwire_find_headers variable name header url folder package)
  find_path(${variable} ${header})
  find_path(${variable} ${header} PATH_SUFFIXES ${name})
  if(NOT ${variable})
    # `folder` has no CMakeLists.txt, so the library's own build is skipped.
    thinwire_download(${name} ${url} ${package} SOURCE_SUBDIR ${folder})
    set(${variable} ${${name}_SOURCE_DIR}/${folder} PARENT_SCOPE)
  endif()
endfunction()

find_package(Threads REQUIRED)

find_package(OpenSSL 3 QUIET COMPONENTS SSL Crypto)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "Thinwire needs OpenSSL 3. On Debian or Ubuntu: apt install libssl-dev")
endif()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  # A C++ installation links Highway, so it is installed there too. Wheels leave it out.
  set(HWY_ENABLE_INSTALL ON CACHE BOOL "")
  thinwire_download(highway
    https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz libhwy-dev)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
  get_target_property(highway_includes hwy INTERFACE_INCLUDE_DIRECTORIES)
  set_target_properties(hwy PROPERTIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "${highway_includes}")
endif()

thinwire_find_headers(ASIO_INCLUDE_DIR asio asio/io_context.hpp
  https://github.com/chriskohlhoff/asio/archive/refs/tags/asio-1-22-1.tar.gz asio/include libasio-dev)
thinwire_find_headers(JSON_INCLUDE_DIR json nlohmann/json.hpp
  https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz include nlohmann-json3-dev)
thinwire_find_headers(UTFCPP_INCLUDE_DIR utf8cpp utf8/cpp17.h
  https://github.com/nemtrif/utfcpp/archive/refs/tags/v3.2.3.tar.gz source libutfcpp-dev)

if(THINWIRE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(NOT MPI_CXX_FOUND)
  message(STATUS "Building without the MPI engine. On Debian or Ubuntu: apt install libopenmpi-dev")
endif()

if(THINWIRE_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF CACHE BOOL "")
    thinwire_download(googletest
      https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
      "libgtest-dev libgmock-dev")
  endif()
endif()
