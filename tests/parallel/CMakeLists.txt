parley_test(parallel_test
  SOURCES group_test.cc local_ranks.cc reading_test.cc sharding_test.cc
  DEPS kernels_harness model_test_support parley_parallel)
