# Every tests/c/test_*.c is a cmocka program. The other C files there are shared by them.

enable_testing()
file(GLOB tests CONFIGURE_DEPENDS tests/c/test_*.c)
file(GLOB shared CONFIGURE_DEPENDS tests/c/*.c)
list(FILTER shared EXCLUDE REGEX "/test_[^/]*$")

# The libraries are static, so a test takes from them only what it uses.
set(libraries server cmocka)
if(shared)
  add_library(test_support STATIC ${shared})
  target_link_libraries(test_support PUBLIC ${libraries})
  set(libraries test_support)
endif()

foreach(source IN LISTS tests)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${libraries})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
