#include "worker/checkpoint/tensor_set.h"

#include "common/status.h"
#include "worker/checkpoint/fused_experts.h"
#include "worker/checkpoint/lit_llama.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/checkpoint/torch_file.h"
#include "worker/checkpoint/weight_files.h"

namespace parley {
namespace {

absl::StatusOr<std::vector<Tensor>> ReadContainer(const MappedFile& file) {
  if (IsSafetensors(file)) return ReadSafetensors(file);
  if (IsTorchFile(file)) return ReadTorchFile(file);
  if (file.text().empty()) return InvalidArgument("the file is empty");
  if (file.text().starts_with("version https://git-lfs")) {
    return InvalidArgument("it is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  if (file.text().starts_with("GGUF")) return InvalidArgument("GGUF files are not supported");
  return InvalidArgument("it is not a safetensors file, nor one from torch.save");
}

absl::Status Mismatch(const Tensor& tensor, std::optional<DType> type, const Shape& shape) {
  return InvalidArgument("tensor %s is %s %s, but the config calls for %s %s", tensor.name,
                         DTypeName(tensor.type), ShapeText(tensor.shape),
                         type ? DTypeName(*type) : "float", ShapeText(shape));
}

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

absl::StatusOr<TensorSet> TensorSet::Open(const std::filesystem::path& path) {
  std::filesystem::path weights_file = path;
  if (std::error_code error; std::filesystem::is_directory(path, error)) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
    ASSIGN_OR_RETURN(const std::string name, ChooseWeightsFile(names));
    weights_file /= name;
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> shards, ListShards(weights_file));
  TensorSet set;
  for (const std::string& shard : shards) {
    RETURN_IF_ERROR(set.AddFile(weights_file.parent_path() / shard));
  }
  return set;
}

absl::Status TensorSet::AddFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const MappedFile> file, MappedFile::Open(path));
  identity_ += file->identity() + " ";
  absl::StatusOr<std::vector<Tensor>> tensors = ReadContainer(*file);
  if (tensors.ok() && IsLitLlama(*tensors)) {
    from_lit_llama_ = true;
    digest_.Add("lit-llama");
    tensors = RenameLitLlama(*std::move(tensors));
  }
  if (tensors.ok()) tensors = SplitFusedExperts(*std::move(tensors));
  RETURN_IF_ERROR(WithContext(tensors.status(), path.filename().string()));
  for (const Tensor& tensor : *tensors) {
    if (!entries_.emplace(tensor.name, Entry{tensor, file}).second) {
      return InvalidArgument("tensor %s appears a second time in %s", tensor.name,
                             path.filename().string());
    }
  }
  return absl::OkStatus();
}

const Tensor* TensorSet::Find(const std::string& name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : &entry->second.tensor;
}

int64_t TensorSet::SizeOf(const std::string& name) const {
  const Tensor* tensor = Find(name);
  return tensor == nullptr ? 0 : tensor->size();
}

absl::StatusOr<const Tensor*> TensorSet::Claim(const std::string& name, std::optional<DType> type,
                                               const Shape* shape) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return InvalidArgument("tensor %s is missing", name);
  Entry& entry = found->second;
  const Tensor& tensor = entry.tensor;
  entry.taken = true;
  resident_.push_back(&entry);
  const bool type_fits = type ? tensor.type == *type : IsFloat(tensor.type);
  if (shape != nullptr && (!type_fits || tensor.shape != *shape))
    return Mismatch(tensor, type, *shape);
  digest_.Add(absl::StrFormat("%s %s %s", name, DTypeName(tensor.type), ShapeText(tensor.shape)));
  return &tensor;
}

void TensorSet::AddBytes(const Tensor& tensor) {
  Digest bytes;
  bytes.Add(tensor.bytes);
  digest_.Add(bytes.Hex());
}

absl::StatusOr<const Tensor*> TensorSet::Take(const std::string& name) {
  ASSIGN_OR_RETURN(const Tensor* tensor, Claim(name, std::nullopt, nullptr));
  AddBytes(*tensor);
  return tensor;
}

absl::StatusOr<const Tensor*> TensorSet::Take(const std::string& name, std::optional<DType> type,
                                              const Shape& shape) {
  ASSIGN_OR_RETURN(const Tensor* tensor, Claim(name, type, &shape));
  AddBytes(*tensor);
  return tensor;
}

absl::StatusOr<const Tensor*> TensorSet::TakeMatrix(const std::string& name,
                                                    std::optional<DType> type, const Shape& shape,
                                                    const Module& module, Rows rows) {
  ASSIGN_OR_RETURN(const Tensor* tensor, Claim(name, type, &shape));
  AlsoHashPartOf(module.rank);
  for (auto& [rank, part] : parts_) part.Add(*tensor, rows, module, rank);
  return tensor;
}

absl::StatusOr<std::vector<float>> TensorSet::TakeFloats(const std::string& name,
                                                         const Shape& shape) {
  ASSIGN_OR_RETURN(const Tensor* tensor, Take(name));
  if (!IsFloat(tensor->type) || Squeezed(tensor->shape) != Squeezed(shape)) {
    return Mismatch(*tensor, std::nullopt, shape);
  }
  std::vector<float> values(tensor->size());
  if (!ToFloats(*tensor, 0, values)) return NotFinite(*tensor);
  return values;
}

absl::StatusOr<std::vector<float>> TensorSet::TakeOneOrEach(const std::string& name, int count) {
  if (SizeOf(name) != 1) return TakeFloats(name, {count});
  ASSIGN_OR_RETURN(const std::vector<float> one, TakeFloats(name, {1}));
  return std::vector<float>(count, one[0]);
}

void TensorSet::ReleaseTaken() {
  for (const Entry* entry : resident_) entry->file->Release(entry->tensor.bytes);
  resident_.clear();
}

std::vector<std::string> TensorSet::Untaken() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (!entry.taken) names.push_back(name);
  }
  return names;
}

absl::Status NotFinite(const Tensor& tensor) {
  return InvalidArgument("tensor %s holds a value that is not finite", tensor.name);
}

}  // namespace parley
