# A user's project. It sets no C++ standard, since the package brings its own.
cmake_minimum_required(VERSION 3.16)
project(consumer C CXX)
find_package(aliquot 0.1 REQUIRED)

set(examples ${CMAKE_CURRENT_SOURCE_DIR}/../../../docs/examples)
add_executable(pmr ${examples}/bindings/pmr.cc)
target_link_libraries(pmr aliquot::aliquot)
add_executable(build_and_run ${examples}/runtime/build_and_run.cc)
target_link_libraries(build_and_run aliquot::runtime)
add_executable(c_api ${examples}/bindings/c_api.c)
target_link_libraries(c_api aliquot::c)
