parley_library(parley_base
  SOURCES locked_folder.cc log.cc process.cc random_id.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::time
       absl::synchronization absl::flat_hash_map spdlog::spdlog Threads::Threads)
target_link_libraries(parley_base PRIVATE nlohmann_json::nlohmann_json)

parley_library(parley_json SOURCES json.cc text_file.cc unicode.cc DEPS parley_base)
target_link_libraries(parley_json PRIVATE
  nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::UTF8PROC)

parley_library(parley_flags
  SOURCES flags.cc server_flags.cc worker_flags.cc
  DEPS parley_base CLI11::CLI11)
# CLI11 takes twice as long to compile with optimization, and runs once.
set_source_files_properties(flags.cc PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS PARLEY_VERSION="${PROJECT_VERSION}")

parley_library(parley_rpc
  SOURCES access/guard.cc access/quota.cc access/tls_files.cc access/tokens_file.cc
          access/watched_files.cc address.cc rpc_channel.cc rpc_server.cc rpc_status.cc signals.cc
  DEPS parley_flags parley_health_proto parley_json gRPC::grpc++ gRPC::grpc++_reflection
       absl::cleanup absl::flat_hash_set OpenSSL::SSL)

parley_library(parley_http
  SOURCES http_exchange.cc http_server.cc http_socket.cc
  DEPS parley_rpc absl::cleanup absl::flat_hash_set PkgConfig::MICROHTTPD PkgConfig::GNUTLS)

parley_library(parley_serving
  SOURCES request_screen.cc screened_service.cc served_call.cc telemetry/metrics.cc
          telemetry/metrics_port.cc telemetry/replica_metrics.cc telemetry/trace_context.cc
  DEPS parley_http parley_proto PkgConfig::PROMETHEUS)
