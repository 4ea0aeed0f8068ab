// The messages between ranks that have a structure.

#include "common/log.h"
#include "tests/fuzz/targets.h"
#include "worker/parallel/protocol.h"

namespace parley::fuzz {
namespace {

template <typename T>
bool CheckAs(std::string_view message) {
  const absl::StatusOr<T> value = wire::Reader(std::string(message)).Read<T>();
  if (!value.ok()) return false;
  const std::string encoded = wire::Encode(*value);
  PARLEY_CHECK(encoded.size() <= message.size());
  PARLEY_CHECK(wire::Encode(wire::Reader(encoded).Take<T>()).size() == encoded.size());
  PARLEY_CHECK(!wire::Reader(encoded.substr(0, encoded.size() - 1)).Read<T>().ok());
  return true;
}

using Masks = std::vector<std::vector<uint32_t>>;

bool CheckMessage(std::string_view message) {
  return CheckAs<StepPlan>(message) + CheckAs<ModelAdapter>(message) + CheckAs<RankInfo>(message) +
             CheckAs<Masks>(message) >
         0;
}

std::vector<std::string> Messages() {
  const StepPlan plan = {
      .tokens = {5, 6}, .chunks = {{0, 2}}, .pages = {3}, .samples = {{.row = 1}}, .copies = {{}}};
  const LinearAdapter product = {.norm = Norm{.gain = {1, 2}}, .rank = 1, .bias = {0.5}};
  const ModelAdapter adapter = {
      .products = {nullptr, std::make_shared<LinearAdapter>(product)},
      .attentions = {std::make_shared<AttentionAdapter>(AttentionAdapter{.gates = {1}})}};
  return {wire::Encode(plan), wire::Encode(adapter), wire::Encode(RankInfo{.device = "cpu"}),
          wire::Encode(Masks{{1, 2}, {}})};
}

}  // namespace

Target RanksTarget() { return {"ranks", CheckMessage, Messages}; }

}  // namespace parley::fuzz
