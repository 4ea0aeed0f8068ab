parley_library(tampering SOURCES tampering.cc DEPS checkpoint_test_support parley_kernels)

parley_library(model_test_support
  SOURCES planted_faults.cc served_model.cc
  DEPS parley_model parley_text tampering)
target_compile_options(model_test_support PRIVATE -O0)

parley_test(model_test
  SOURCES accuracy_test.cc families_test.cc formats_test.cc layout_test.cc lit_llama_test.cc
          loader_test.cc quality_test.cc
  DEPS model_test_support)

parley_test(fallback_test
  SOURCES fallback_test.cc
  DEPS parley_replica tampering)

parley_program(model_benchmark
  SOURCES model_benchmark.cc
  DEPS parley_flags parley_model parley_text)

parley_program(fault_sweep SOURCES fault_sweep.cc DEPS model_test_support)
