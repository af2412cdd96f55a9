# GMP ships no CMake package. This defines secagg::gmp, for the build and for the installed package.
find_path(GMP_INCLUDE_DIR gmp.h)
find_library(GMP_LIBRARY gmp)
set(secagg_gmp_missing "secagg needs GMP and its header: install libgmp-dev, gmp-devel or gmp")
if(GMP_INCLUDE_DIR AND GMP_LIBRARY AND NOT TARGET secagg::gmp)
  add_library(secagg::gmp UNKNOWN IMPORTED)
  set_target_properties(secagg::gmp PROPERTIES
    IMPORTED_LOCATION "${GMP_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${GMP_INCLUDE_DIR}")
endif()
