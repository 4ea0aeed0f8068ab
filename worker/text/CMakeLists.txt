parley_library(parley_text
  SOURCES
    added_tokens.cc bpe.cc bpe_files.cc marked_text.cc normalizer.cc pattern.cc piece_model.cc
    pre_tokenizer.cc sentencepiece_file.cc text_stream.cc tokenizer.cc
    tokenizer_config.cc vocabulary.cc chat_template.cc reply_splitter.cc reply_style.cc
    jinja/builtins.cc jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/parser.cc
    jinja/print.cc jinja/template.cc jinja/value.cc
  DEPS parley_json)
target_link_libraries(parley_text PRIVATE
  nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::PCRE2 PkgConfig::SENTENCEPIECE
  PkgConfig::UTF8PROC PkgConfig::XXHASH)

add_subdirectory(grammar)
