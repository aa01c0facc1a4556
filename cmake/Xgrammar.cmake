# xgrammar, which scripts/setup compiles once for all build folders, and C++ for the shim around it.

set(XGRAMMAR_DIR ${PROJECT_SOURCE_DIR}/build/xgrammar CACHE PATH "Where scripts/setup-xgrammar has built it.")
if(NOT EXISTS ${XGRAMMAR_DIR}/libxgrammar.a)
    message(FATAL_ERROR "${XGRAMMAR_DIR} has no libxgrammar.a. Run scripts/setup, which fetches and compiles it.")
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)

add_library(xgrammar STATIC IMPORTED)
set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${XGRAMMAR_DIR}/libxgrammar.a)
foreach(folder include cpp 3rdparty/picojson 3rdparty/dlpack/include)
    target_include_directories(xgrammar INTERFACE ${XGRAMMAR_DIR}/source/${folder})
endforeach()
target_compile_definitions(xgrammar INTERFACE XGRAMMAR_LOG_CUSTOMIZE=1)
target_link_options(xgrammar INTERFACE LINKER:--gc-sections)
