# The libraries of the server, each as PkgConfig::NAME. scripts/setup installs them.

find_package(PkgConfig REQUIRED)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(event REQUIRED IMPORTED_TARGET libevent libevent_openssl libevent_pthreads)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc gpr)
pkg_check_modules(json REQUIRED IMPORTED_TARGET json-c)
pkg_check_modules(openssl REQUIRED IMPORTED_TARGET openssl>=3)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq)
# Only its packer is used, which is all in its headers.
find_path(MSGPACK_INCLUDE_DIR msgpack/pack.h REQUIRED)

# pkg-config lists the dozens of libraries that gRPC uses itself.
add_link_options(LINKER:--as-needed)
