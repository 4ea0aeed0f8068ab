parley_library(parley_checkpoint
  SOURCES blob_download.cc digest.cc http_get.cc hub.cc mapped_file.cc parallel.cc safetensors.cc
          settings.cc tensor.cc tensor_set.cc weight_files.cc weight_storage.cc
          fused_experts.cc lit_llama.cc part_digest.cc pickle.cc stored_zip.cc torch_file.cc
          formats/awq.cc formats/bitsandbytes.cc formats/compressed_tensors.cc formats/format.cc
          formats/fp8.cc formats/gptq.cc formats/int8_opt.cc formats/packed_groups.cc
          formats/scaled_bytes.cc formats/stack.cc
  DEPS parley_json parley_kernel_common absl::cleanup absl::int128 nlohmann_json::nlohmann_json CURL::libcurl
       OpenSSL::Crypto PkgConfig::LIBZIP PkgConfig::XXHASH)
# Below -O3, GCC does not vectorize loops of unknown length.
set_source_files_properties(tensor.cc PROPERTIES COMPILE_OPTIONS -O3)
