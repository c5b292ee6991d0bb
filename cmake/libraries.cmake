# Defines the targets libuv, jansson, llhttp, python_headers and, for the tests, cmocka.
#
# Each is the system's if that will do, and otherwise Debian's, unpacked with no root. To use a
# copy from somewhere else, name its prefix in CMAKE_PREFIX_PATH.

set(HOTDESK_DEBIAN_ROOT ${CMAKE_BINARY_DIR}/debian CACHE PATH "Where to unpack Debian's packages")
set(debian_usr ${HOTDESK_DEBIAN_ROOT}/usr)
cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST chosen)
set(prefixes ${CMAKE_PREFIX_PATH} ${chosen} /usr/local /usr ${debian_usr})

function(report_missing what packages reason)
  list(JOIN packages " " names)
  message(FATAL_ERROR "hotdesk needs ${what}, and ${reason}\n"
                      "Install it and build again. Debian 12 has it in: ${names}")
endfunction()

function(unpack what packages)
  message(STATUS "Using Debian's ${packages}")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/debian.py ${HOTDESK_DEBIAN_ROOT}
            ${packages}
    RESULT_VARIABLE failed
    ERROR_VARIABLE reason ERROR_STRIP_TRAILING_WHITESPACE)
  if(failed)
    report_missing("${what}" "${packages}" "${reason}")
  endif()
endfunction()

# Puts in the wheel the licence of the library that is installed under the same prefix as `folder`.
function(install_licence name package folder)
  string(REGEX REPLACE "/(include|share)(/.*)?$" "" prefix ${folder})
  find_file(${name}_LICENCE NAMES copyright LICENSE LICENSE-MIT NO_DEFAULT_PATH
            PATHS ${prefix}/share/doc/${package} ${prefix}/share/licenses/${name})
  if(${name}_LICENCE)
    file(REAL_PATH ${${name}_LICENCE} licence)
    install(FILES ${licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME LICENSE.${name})
  else()
    message(WARNING "Set ${name}_LICENCE to ${name}'s licence before you pass this wheel on.")
  endif()
endfunction()

function(header_is_recent result folder)
  file(STRINGS ${folder}/${header} lines REGEX "${recent}")
  if(NOT lines)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Defines the target `name` if there is a `header` with a line that matches `recent`, and under the
# same prefix a library with one of the remaining arguments as its file name.
function(import_library name header recent)
  foreach(prefix IN LISTS prefixes)
    find_path(include ${header} PATHS ${prefix}/include NO_DEFAULT_PATH NO_CACHE
              VALIDATOR header_is_recent)
    find_library(library NAMES ${ARGN} PATHS ${prefix}/lib ${prefix}/lib64 NO_DEFAULT_PATH NO_CACHE
                 PATH_SUFFIXES ${CMAKE_LIBRARY_ARCHITECTURE})
    if(include AND library)
      message(STATUS "Found ${name}: ${library}")
      add_library(${name} UNKNOWN IMPORTED)
      set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${library}
                                               INTERFACE_INCLUDE_DIRECTORIES ${include})
      set(${name}_include ${include} PARENT_SCOPE)
      return()
    endif()
    unset(include)
    unset(library)
  endforeach()
endfunction()

# The arguments after `packages` are those of import_library().
macro(require_library what packages name)
  import_library(${name} ${ARGN})
  if(NOT TARGET ${name})
    unpack("${what}" "${packages}")
    import_library(${name} ${ARGN})
  endif()
  if(NOT TARGET ${name})
    report_missing("${what}" "${packages}" "this system's package is not that.")
  endif()
endmacro()

require_library("a static libuv, 1.44 or later" libuv1-dev
                libuv uv.h uv_available_parallelism libuv_a.a libuv.a)
target_link_libraries(libuv INTERFACE Threads::Threads ${CMAKE_DL_LIBS} rt)
install_licence(libuv libuv1-dev ${libuv_include})

require_library("a static jansson, 2.14 or later" libjansson-dev
                jansson jansson.h json_object_getn libjansson.a)
install_licence(jansson libjansson-dev ${jansson_include})

import_library(llhttp llhttp.h "define LLHTTP_VERSION_MAJOR 9" libllhttp.a)
if(TARGET llhttp)
  install_licence(llhttp libllhttp-dev ${llhttp_include})
else()
  # Debian 12 has llhttp only as the C source inside a package for Node.js.
  set(prefix /usr)
  if(NOT EXISTS ${prefix}/share/llhttp/llhttp.c)
    unpack("a static llhttp 9, or llhttp's C source" node-llhttp)
    set(prefix ${debian_usr})
  endif()
  set(sources api.c http.c llhttp.c)
  list(TRANSFORM sources PREPEND ${prefix}/share/llhttp/)
  add_library(llhttp STATIC ${sources})
  target_include_directories(llhttp SYSTEM PUBLIC ${prefix}/share/include/llhttp)
  target_compile_definitions(llhttp PUBLIC LLHTTP_STRICT_MODE=1)
  install_licence(llhttp node-llhttp ${prefix}/share)
endif()

# An extension for the stable ABI links to nothing, so Python's headers are all that it needs.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig as s; print(s.get_path('include'))"
                OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT EXISTS ${folders}/Python.h)
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  unpack("the C headers of ${python}" lib${python}-dev)
  # Debian's pyconfig.h includes one for the architecture, by its path from the second folder.
  set(folders ${debian_usr}/include/${python} ${debian_usr}/include)
endif()
add_library(python_headers INTERFACE)
target_include_directories(python_headers SYSTEM INTERFACE ${folders})

if(HOTDESK_TESTS)
  require_library(cmocka "libcmocka-dev;libcmocka0" cmocka cmocka.h cmocka_run_group_tests cmocka)
endif()
