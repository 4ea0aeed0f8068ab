parley_library(fuzz_targets
  SOURCES checkpoint_targets.cc file_targets.cc http_target.cc model_targets.cc mutator.cc
          ranks_target.cc reply_targets.cc targets.cc text_targets.cc
  DEPS parley_grammar parley_openai_bodies parley_quantizer parley_rpc)
# These only call the parsers, and optimizing them doubles their build time.
set_source_files_properties(file_targets.cc model_targets.cc ranks_target.cc PROPERTIES
  COMPILE_OPTIONS -O0)

parley_test(property_test SOURCES property_test.cc DEPS fuzz_targets)

if(PARLEY_FUZZ)
  # Its coverage would draw the search away from Parley's own parsers.
  target_compile_options(xgrammar PRIVATE -fno-sanitize=all)
  parley_program(fuzzer SOURCES fuzzer.cc DEPS fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
