# Linked into every program of the tsan preset.
add_library(tsan_edges OBJECT locks.cc grpc_calls.cc)
target_link_libraries(tsan_edges PRIVATE absl::status absl::synchronization gRPC::grpc++)
_parley_configure(tsan_edges)
# mold exports what a library refers to, whatever the script says.
target_link_options(tsan_edges INTERFACE -fuse-ld=gold
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/unexported.map)
