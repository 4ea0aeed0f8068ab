parley_library(parley_fake_backend SOURCES fake_backend.cc DEPS parley_base)

parley_test(engine_test
  SOURCES cache_test.cc constraint_test.cc harness.cc memory_plan_test.cc random_test.cc
          same_bits_test.cc scheduling_test.cc speculation_test.cc tile_fitter_test.cc
  DEPS parley_engine parley_fake_backend parley_kernels parley_model)

parley_program(scheduler_benchmark
  SOURCES scheduler_benchmark.cc
  DEPS parley_engine parley_fake_backend)
