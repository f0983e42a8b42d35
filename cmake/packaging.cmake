# The Debian package and the PGXN archive.
execute_process(COMMAND ${PG_CONFIG} --version OUTPUT_VARIABLE pg_version COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "[0-9]+" pg_major "${pg_version}")

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME postgresql-${pg_major}-pg-trickle)
set(CPACK_PACKAGE_CONTACT "The pg_trickle contributors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "query results that keep themselves up to date")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Stream tables follow a query by applying the changes to its sources.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION database)
set(CPACK_DEBIAN_PACKAGE_DEPENDS postgresql-${pg_major})
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_STRIP_FILES ON)
include(CPack)

configure_file(META.json.in META.json @ONLY)
set(archive pg_trickle-${PROJECT_VERSION})
add_custom_target(dist WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  COMMAND git archive --prefix=${archive}/ --add-file=${CMAKE_BINARY_DIR}/META.json
                          --output=${CMAKE_BINARY_DIR}/${archive}.zip HEAD)
