parley_library(parley_engine
  SOURCES block_folder.cc engine.cc host_tier.cc kv_lease.cc mask_maker.cc memory_plan.cc
          offloader.cc page_key.cc prefix_cache.cc scheduler.cc sequence.cc step.cc
          task_thread.cc tile_fitter.cc
          speculation/draft_model.cc speculation/draft_rows.cc speculation/lookup.cc
          speculation/speculator.cc speculation/step_costs.cc
  DEPS parley_base parley_kernel_common absl::cleanup absl::flat_hash_set PkgConfig::XXHASH)
