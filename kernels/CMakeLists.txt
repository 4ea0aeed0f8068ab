parley_library(parley_kernel_common
  SOURCES collective.cc dequantize.cc gpu_count.cc host.cc host_backend.cc model_adapter.cc
          model_shape.cc operand_checks.cc rope_table.cc thread_pool.cc
  DEPS parley_base absl::function_ref)

add_subdirectory(cpu)
add_subdirectory(reference)

parley_library(parley_kernels SOURCES devices.cc DEPS parley_cpu)

if(PARLEY_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(parley_kernels PRIVATE parley_cuda)
  set_source_files_properties(devices.cc PROPERTIES
    COMPILE_DEFINITIONS "PARLEY_CUDA;$<$<BOOL:${NCCL_INCLUDE_DIR}>:PARLEY_NCCL>")
endif()
