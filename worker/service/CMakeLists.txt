parley_library(parley_replica
  SOURCES fatal_exit.cc quality.cc rank_report.cc ranks.cc replica.cc
  DEPS parley_checkpoint parley_flags parley_kernels parley_model parley_parallel parley_session)

parley_program(parley-worker
  SOURCES adapter_installer.cc adapter_keeper.cc handlers.cc inference_service.cc main.cc
          requests.cc responses.cc structure_requests.cc
  DEPS parley_feed_service parley_replica parley_serving)
set_source_files_properties(inference_service.cc PROPERTIES
  COMPILE_DEFINITIONS PARLEY_VERSION="${PROJECT_VERSION}")
