#pragma once

#include <span>
#include <string>

#include "kernels/ops.h"

namespace parley {

// Looks in a layer's grouped weights for what a converter scrambles: the axes of the scales, and
// the order of the codes in a word. It says so only where the weights fit another layout far better
// than their own, so weights with no pattern at all pass. Empty if they pass. Its time does not
// grow with the layer.
std::string FindScrambledLayout(std::span<const Op> layer);

}  // namespace parley
