# Defines ringshard::ringshard, which is shared, and ringshard::static.
if(NOT TARGET ringshard::ringshard)
  get_filename_component(_ringshard "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(ringshard::ringshard SHARED IMPORTED)
  set_target_properties(ringshard::ringshard PROPERTIES
    IMPORTED_LOCATION "${_ringshard}/lib/libringshard.so.1"
    IMPORTED_SONAME libringshard.so.1)
  add_library(ringshard::static STATIC IMPORTED)
  set_target_properties(ringshard::static PROPERTIES
    IMPORTED_LOCATION "${_ringshard}/lib/libringshard.a"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
  set_target_properties(ringshard::ringshard ringshard::static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_ringshard}/include")
  unset(_ringshard)
endif()
