# All of this is parley-quantize's alone, so that no server links the linear algebra libraries.
parley_library(parley_solvers
  SOURCES cpu_algebra.cc eight_bits.cc gptq.cc workshop.cc
  DEPS parley_kernels parley_rounding PkgConfig::OPENBLAS)
set_source_files_properties(cpu_algebra.cc eight_bits.cc gptq.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(PARLEY_CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()
# The servers' images are built with a toolkit that has neither library.
if(PARLEY_CUDA AND TARGET CUDA::cublas AND TARGET CUDA::cusolver)
  parley_library(parley_solver_kernels SOURCES cuda/solver_kernels.cu DEPS CUDA::cudart_static)
  set_target_properties(parley_solver_kernels PROPERTIES CUDA_ARCHITECTURES "80;90-real")
  target_sources(parley_solvers PRIVATE cuda/algebra.cc)
  target_link_libraries(parley_solvers PRIVATE
    parley_cuda parley_solver_kernels CUDA::cublas CUDA::cusolver)
  set_source_files_properties(workshop.cc PROPERTIES COMPILE_DEFINITIONS PARLEY_CUDA_ALGEBRA)
endif()

parley_library(parley_quantizer
  SOURCES comparison.cc documents.cc gpt2_as_opt.cc input_meter.cc layer_quantizer.cc
          layer_source.cc output_folder.cc own_samples.cc progress.cc quantize_model.cc
          residual_stream.cc samples.cc shard_writer.cc stored_form.cc
  DEPS parley_model parley_solvers parley_text)
set_source_files_properties(stored_form.cc PROPERTIES
  COMPILE_DEFINITIONS PARLEY_VERSION="${PROJECT_VERSION}")

parley_program(parley-quantize
  SOURCES compare_command.cc main.cc quantize_command.cc quantize_flags.cc verdict.cc
  DEPS parley_quantizer parley_rpc)
# These only read settings and arrange files, and optimizing them doubles their build time.
set_source_files_properties(compare_command.cc documents.cc gpt2_as_opt.cc quantize_command.cc
  quantize_flags.cc quantize_model.cc shard_writer.cc verdict.cc PROPERTIES COMPILE_OPTIONS -O0)
