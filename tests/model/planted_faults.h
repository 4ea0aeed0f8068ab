#pragma once

#include <filesystem>
#include <string>

#include "tests/checkpoint/support.h"

// The mistakes that converters and loaders make, to plant in a sound model.
namespace parley {

// Stores a BF16 Llama's linears as compressed-tensors W4A16.
void PackInt4(ModelCopy& copy);

struct PlantedFault {
  // In the layers from `first` up to `end`, of what PackInt4 left.
  void Plant(OwnedTensors& tensors, int first, int end) const;

  const char* name;
  const char* suffix;  // Of the damaged tensors' names.
  void (*damage)(OwnedTensor& tensor);
};

extern const PlantedFault kShiftedZeros;
extern const PlantedFault kTransposedScales;
extern const PlantedFault kUntransposedScales;  // As where the file should hold [groups, outputs].
extern const PlantedFault kSwappedNibbles;
extern const PlantedFault kDroppedScales;

// Gives each of a Llama's layers this scale for an FP8 cache.
void StoreKvScale(OwnedTensors& tensors, float scale);

// A PEFT adapter of rank 8 on every linear of a Llama. A's rows have about unit length, and B's
// values are uniform within `spread`.
void WriteRandomLora(const ScratchFolder& folder, const std::filesystem::path& model, float spread);

}  // namespace parley
