#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/checkpoint/digest.h"
#include "worker/checkpoint/mapped_file.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/part_digest.h"
#include "worker/checkpoint/tensor.h"

namespace parley {

using Shape = std::vector<int64_t>;

// All tensors of a checkpoint, whatever its container and however it is sharded. It keeps track of
// which were taken, so that none is silently left out. Every error names the tensor.
class TensorSet {
 public:
  // `path` is a model's folder, a weights file, or an index of shards.
  static absl::StatusOr<TensorSet> Open(const std::filesystem::path& path);

  // Looks without taking. Null if there is none.
  const Tensor* Find(const std::string& name) const;
  int64_t SizeOf(const std::string& name) const;  // In elements; 0 if there is none.

  absl::StatusOr<const Tensor*> Take(const std::string& name);
  // A `type` of nullopt stands for any float type.
  absl::StatusOr<const Tensor*> Take(const std::string& name, std::optional<DType> type,
                                     const Shape& shape);
  // A module's own values. Its bytes go to parts(), and not to digest().
  using Rows = MatrixRows;
  absl::StatusOr<const Tensor*> TakeMatrix(const std::string& name, std::optional<DType> type,
                                           const Shape& shape, const Module& module, Rows rows);
  // Finite values of any float type. Extents of 1 are ignored when shapes are compared.
  absl::StatusOr<std::vector<float>> TakeFloats(const std::string& name, const Shape& shape);
  // `count` floats, stored as that many or as one for all.
  absl::StatusOr<std::vector<float>> TakeOneOrEach(const std::string& name, int count);

  // Takes what was taken so far out of resident memory.
  void ReleaseTaken();

  std::vector<std::string> Untaken() const;

  // Of the names, types and shapes taken so far, and the bytes of all but matrices.
  const Digest& digest() const { return digest_; }

  // Of the matrices taken so far, by rank: the module's own rank, and any that were asked for.
  const std::map<int, PartDigest>& parts() const { return parts_; }
  void AlsoHashPartOf(int rank) { parts_[rank]; }

  // MappedFile::identity of every file.
  const std::string& identity() const { return identity_; }

  // Its tensors were renamed, as lit_llama.h says.
  bool from_lit_llama() const { return from_lit_llama_; }

 private:
  struct Entry {
    Tensor tensor;
    std::shared_ptr<const MappedFile> file;
    bool taken = false;
  };

  absl::Status AddFile(const std::filesystem::path& path);
  // Marks it as taken, and adds all but its bytes to the digest.
  absl::StatusOr<const Tensor*> Claim(const std::string& name, std::optional<DType> type,
                                      const Shape* shape);
  void AddBytes(const Tensor& tensor);

  std::map<std::string, Entry> entries_;
  std::vector<const Entry*> resident_;
  Digest digest_;
  std::map<int, PartDigest> parts_;
  std::string identity_;
  bool from_lit_llama_ = false;
};

absl::Status NotFinite(const Tensor& tensor);

}  // namespace parley
