cmake_minimum_required(VERSION 3.24)
project(thinwire_example CXX)

if(NOT TARGET thinwire::thinwire)
  find_package(thinwire REQUIRED)
endif()

add_executable(all_reduce all_reduce.cpp)
target_link_libraries(all_reduce PRIVATE thinwire::thinwire)
