parley_library(parley_measures
  SOURCES bench/measures.cc bench/openai_stream.cc bench/plot.cc bench/report.cc
  DEPS parley_base nlohmann_json::nlohmann_json)

parley_library(parley_commands
  SOURCES adapters.cc bench/cases.cc bench/command.cc bench/grpc_target.cc bench/load.cc
          bench/openai_target.cc client.cc converse.cc demo.cc devices.cc health_probe.cc
          serve.cc sessions.cc status.cc structure_flags.cc supervisor.cc
  DEPS parley_json parley_measures parley_rpc parley_proto parley_kernel_common absl::cleanup
       CURL::libcurl)

parley_program(parley SOURCES main.cc DEPS parley_commands)
