#include "kernels/cuda/linear_kernel.cuh"

namespace parley::cuda {

cudaError_t LaunchListedLinear(const LinearArgs& args, const Step& step) {
  const RowSet rows = step.Rows(args.sample_rows);
  const GroupCut cut = CutGroups(args.groups, rows.capacity, /*portable=*/false);
  const LinearLaunch launch = {args, ChooseTiling(args.weights, args.groups, cut), rows};
  const Grid grid = {.blocks = dim3(launch.tiling.parts, args.weights.tiles, cut.entries),
                     .threads = kLinearThreads,
                     .shared_bytes = launch.tiling.shared_bytes,
                     .cluster = launch.tiling.parts,
                     .hogs_registers = launch.tiling.hogs_registers};
  return WithFormat(args.weights.format, [&]<typename Format>() {
    if (cut.tile_rows == 8) return Launch<Linear<Format, 8, true>>(step, grid, launch);
    if (cut.tile_rows == 32) return Launch<Linear<Format, 32, true>>(step, grid, launch);
    return Launch<Linear<Format, 128, true>>(step, grid, launch);
  });
}

}  // namespace parley::cuda
