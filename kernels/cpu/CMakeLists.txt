parley_library(parley_cpu
  SOURCES attention.cc backend.cc experts.cc forward_pass.cc isa.cc isa_avx2.cc isa_avx512.cc
          isa_portable.cc kv_cache.cc mapping.cc multiplier.cc outliers.cc packed_weights.cc rank_exchange.cc
          sampler.cc
  DEPS parley_kernel_common)
