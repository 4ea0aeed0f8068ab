find_package(CUDAToolkit 12.4 REQUIRED)

# parley_cuda_kernels(NAME ARCHITECTURES file...)
function(parley_cuda_kernels name architectures)
  parley_library(${name} SOURCES ${ARGN} DEPS parley_cuda_tiling CUDA::cudart_static)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  # Without -fmad=false, one kernel could fuse a multiply and an add that another rounds apart.
  target_compile_options(${name} PRIVATE -fmad=false --expt-relaxed-constexpr -Xfatbin=-compress-all
                         $<$<BOOL:${PARLEY_WERROR}>:-Werror=all-warnings>)
endfunction()

parley_library(parley_cuda_tiling SOURCES linear_tiling.cc)
parley_cuda_kernels(parley_cuda_hopper 90a-real
  attention_hopper.cu attention_narrow.cu attention_wide.cu linear_grouped.cu linear_listed.cu
  linear_persistent.cu linear_plain.cu sampler_hopper.cu)
# Cards after 8.9 compile these from PTX at first use, so an H100 runs the code that an A100 does.
parley_cuda_kernels(parley_cuda_portable 80
  attention_portable.cu linear_portable.cu sampler_portable.cu)
parley_cuda_kernels(parley_cuda_common "80;90-real"
  attention.cu copy_rows.cu embed.cu gather_samples.cu pack.cu prepare.cu rank_kernels.cu
  routing.cu shortlist.cu wide_heads.cu)
target_link_libraries(parley_cuda_common PUBLIC parley_cuda_hopper parley_cuda_portable)

parley_library(parley_cuda
  SOURCES adapter_tables.cc attention_items.cc backend.cc compiler.cc experts.cc output_order.cc
          plan_writer.cc program.cc rank_linker.cc ranks.cc read_back.cc rough_head.cc runtime.cc
          step_runner.cc weight_loader.cc
  DEPS parley_cuda_common parley_kernel_common)

# Only the header: the library is loaded at run time, by those who use several GPUs.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_INCLUDE_DIR)
  target_sources(parley_cuda PRIVATE nccl_collective.cc)
  target_include_directories(parley_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(parley_cuda PRIVATE ${CMAKE_DL_LIBS})
else()
  message(WARNING "nccl.h was not found, so --tensor-parallel will not work on GPUs")
endif()
