// Plants ever larger faults in SmolLM2-135M, and prints what the quality check makes of each.

#include "absl/strings/str_format.h"
#include "tests/model/planted_faults.h"
#include "tests/model/served_model.h"
#include "worker/model/layout_check.h"
#include "worker/model/open_decoder.h"

namespace parley {
namespace {

constexpr int kLayers = 30;

// Returns whether it was refused.
bool Print(const std::string& fault, const QualityReport& report) {
  const float best = report.passages.empty()
                         ? NAN
                         : std::ranges::min(report.passages, {}, &PassageScore::loss).loss;
  absl::PrintF("%-40s best passage %5.2f, all %5.2f, KL %4.2f  %s\n", fault, best, report.loss,
               report.quantization_loss.value_or(0),
               report.passed() ? "passes" : report.failed_stage);
  std::fflush(stdout);
  return !report.passed();
}

// Each layer is judged alone, so one model with the fault everywhere stands for all.
void PrintLayersMissed(const PlantedFault& fault, const std::filesystem::path& model) {
  Decoder decoder = ValueOf(OpenDecoder(model, {}));
  absl::PrintF("%s: the layout stage misses them in layers {", fault.name);
  for (int layer = 0; layer < kLayers; ++layer) {
    if (FindScrambledLayout(ValueOf(decoder.LayerOps(layer, {}))).empty())
      absl::PrintF(" %d", layer);
  }
  absl::PrintF(" }\n");
}

void Sweep() {
  const std::filesystem::path folder = RealModel(kSmolLm2).value();
  const std::vector<Passage> passages = Passages(folder);
  const auto check = [&](const std::filesystem::path& model, const LoadOptions& options = {}) {
    return ValueOf(ServedModel(Device::kAuto, model, options).Check(passages));
  };
  for (const float spread : {0.2f, 0.5f, 1.0f}) {
    const ScratchFolder lora;
    WriteRandomLora(lora, folder, spread);
    const QualityReport report = check(folder, {.adapters = {{"random", lora.path()}}});
    if (Print(absl::StrFormat("random LoRA within %g", spread), report.adapters.at(0))) break;
  }

  ModelCopy copy(folder);
  for (const float range : {16.0f, 8.0f, 4.0f, 2.0f}) {
    StoreKvScale(copy.tensors, range / kFp8Max);
    const QualityReport report = check(copy.Save(), {.fp8_kv = Fp8KvOptions()});
    if (Print(absl::StrFormat("FP8 cache that clips at %g", range), report)) break;
  }

  PackInt4(copy);
  Print("int4, sound", check(copy.Save()));
  const OwnedTensors sound = copy.tensors;
  for (const PlantedFault& fault :
       {kDroppedScales, kShiftedZeros, kSwappedNibbles, kTransposedScales}) {
    for (const int layers : {1, 2, 4, 8, 16, kLayers}) {
      copy.tensors = sound;
      fault.Plant(copy.tensors, (kLayers - layers) / 2, (kLayers + layers) / 2);
      if (Print(absl::StrFormat("%s in %d middle layers", fault.name, layers), check(copy.Save())))
        break;
    }
  }
  for (const PlantedFault& fault : {kSwappedNibbles, kTransposedScales, kUntransposedScales}) {
    copy.tensors = sound;
    fault.Plant(copy.tensors, 0, kLayers);
    PrintLayersMissed(fault, copy.Save());
  }
  for (const PlantedFault& fault : {kDroppedScales, kShiftedZeros, kSwappedNibbles}) {
    for (const int layer : {0, 7, 22, kLayers - 1}) {
      copy.tensors = sound;
      fault.Plant(copy.tensors, layer, layer + 1);
      Print(absl::StrFormat("%s in layer %d", fault.name, layer), check(copy.Save()));
    }
  }
}

}  // namespace
}  // namespace parley

int main() { parley::Sweep(); }
