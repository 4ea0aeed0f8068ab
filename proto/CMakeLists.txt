# parley_proto_library(NAME PROTO file ROOT folder [GRPC]). The header is included by the file's
# path below ROOT, with .pb.h (or .grpc.pb.h) for .proto.
function(parley_proto_library name)
  cmake_parse_arguments(ARG "GRPC" "PROTO;ROOT" "" ${ARGN})
  set(out ${PROJECT_BINARY_DIR}/generated)
  string(REGEX REPLACE "\\.proto$" "" stem ${out}/${ARG_PROTO})
  set(files ${stem}.pb.cc ${stem}.pb.h)
  set(options --cpp_out=${out})
  set(libraries protobuf::libprotobuf)
  if(ARG_GRPC)
    list(APPEND files ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND options --grpc_out=${out}
         --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    list(APPEND libraries gRPC::grpc++)
  endif()
  file(MAKE_DIRECTORY ${out})
  add_custom_command(
    OUTPUT ${files}
    COMMAND protobuf::protoc -I ${ARG_ROOT} ${options} ${ARG_ROOT}/${ARG_PROTO}
    DEPENDS ${ARG_ROOT}/${ARG_PROTO}
    VERBATIM)
  add_library(${name} STATIC ${files})
  target_include_directories(${name} SYSTEM PUBLIC ${out})
  target_link_libraries(${name} PUBLIC ${libraries})
  # Debian's libsentencepiece exports parts of an older protobuf. If it is loaded first, they
  # replace the real ones, and the program crashes before main.
  target_link_options(${name} INTERFACE
    LINKER:--push-state,--no-as-needed,$<TARGET_FILE:protobuf::libprotobuf>,--pop-state)
endfunction()

parley_proto_library(parley_proto
  PROTO parley/v1/inference.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR} GRPC)
parley_proto_library(parley_feed_proto
  PROTO parley/feed/v1/feed.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR} GRPC)
parley_proto_library(parley_store_proto
  PROTO parley/store/v1/turn.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR})
parley_proto_library(parley_health_proto
  PROTO grpc/health/v1/health.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR})
