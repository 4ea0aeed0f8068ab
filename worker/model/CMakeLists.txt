parley_library(parley_model_config
  SOURCES config.cc module_names.cc partial_rotary.cc rope.cc
  DEPS parley_checkpoint)

parley_library(parley_rounding SOURCES round_to_nearest.cc DEPS parley_checkpoint)
# Below -O3, GCC does not vectorize loops of unknown length. Nothing here reads exception flags.
target_compile_options(parley_rounding PRIVATE -O3 -fno-trapping-math)

add_subdirectory(adapters)

parley_library(parley_model
  SOURCES baselines.cc blame.cc checkpoint_source.cc decoder.cc experts.cc kernel_check.cc
          kv_scales.cc late_adapter.cc layerwise_run.cc layout_check.cc loader.cc open_decoder.cc
          passages.cc quality_check.cc random_source.cc scoring.cc weight_source.cc
  DEPS parley_adapters parley_checkpoint parley_kernels parley_rounding)
set_source_files_properties(random_source.cc PROPERTIES COMPILE_OPTIONS -O3)
