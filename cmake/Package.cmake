# `cmake --install`, and the Debian package that `cpack` makes of the same files.

include(GNUInstallDirs)

# `lockstep serve` looks for the other two in its own folder.
install(TARGETS lockstep lockstep-router lockstep-worker)
install(DIRECTORY proto/lockstep/v1 DESTINATION ${CMAKE_INSTALL_DATADIR}/lockstep/proto/lockstep)
install(FILES README.md TYPE DOC)
install(DIRECTORY ${XGRAMMAR_DIR}/licenses/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/xgrammar)
install(DIRECTORY docs deploy examples TYPE DOC PATTERN __pycache__ EXCLUDE PATTERN .gitignore EXCLUDE)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "Lockstep maintainers" CACHE STRING "The package's Maintainer field.")
set(CPACK_PACKAGE_DESCRIPTION "Serves language models over gRPC and an OpenAI-compatible API. The same request
gives the same tokens and logprob bits, whatever the load.")
set(CPACK_STRIP_FILES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/PackageModes.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates) # To download models.
if(LOCKSTEP_CUDA)
    set(CPACK_DEBIAN_PACKAGE_SUGGESTS libnccl2) # Loaded at run time, and only for several GPUs.
endif()

include(CPack)
