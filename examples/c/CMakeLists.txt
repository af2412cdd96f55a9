cmake_minimum_required(VERSION 3.18)
project(secagg_example LANGUAGES C)

find_package(secagg 0.3 REQUIRED)
add_executable(mean mean.c)
target_link_libraries(mean PRIVATE secagg::secagg)
