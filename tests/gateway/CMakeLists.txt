parley_test(gateway_test
  SOURCES bench_measures_test.cc feed_test.cc routing_test.cc
  DEPS parley_feed_service parley_measures parley_routing parley_upstream)

parley_program(gateway_benchmark SOURCES gateway_benchmark.cc DEPS parley_commands parley_feed_service)
add_dependencies(gateway_benchmark parley-gateway)
