cmake_minimum_required(VERSION 3.24)
project(driftline VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_path(DRIFTLINE_DEPS nlohmann/json.hpp REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
set(cli_sources ${sources})
list(FILTER cli_sources INCLUDE REGEX "/src/cli/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/src/cli/[^/]*$")

add_library(driftline_core STATIC ${sources})
target_include_directories(driftline_core PUBLIC include src)
target_include_directories(driftline_core SYSTEM PUBLIC ${DRIFTLINE_DEPS} ${DRIFTLINE_DEPS}/onnxruntime/core/session)
target_compile_definitions(driftline_core PUBLIC DRIFTLINE_VERSION="${PROJECT_VERSION}")
target_compile_options(driftline_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(driftline_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_executable(driftline ${cli_sources})
target_link_libraries(driftline PRIVATE driftline_core)
