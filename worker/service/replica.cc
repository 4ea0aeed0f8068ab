#include "worker/service/replica.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/log.h"
#include "common/status.h"
#include "kernels/devices.h"
#include "worker/checkpoint/digest.h"
#include "worker/checkpoint/hub.h"
#include "worker/checkpoint/mapped_file.h"
#include "worker/parallel/follower.h"
#include "worker/parallel/load_shard.h"
#include "worker/service/quality.h"
#include "worker/session/stable_hash.h"

namespace parley {
namespace {

constexpr int64_t kMib = 1 << 20;

template <typename Int>
std::optional<Int> UnlessZero(Int value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

absl::StatusOr<BackendOptions> DeviceOptions(const WorkerFlags& flags) {
  BackendOptions device = {.threads = flags.threads,
                           .portable_kernels = flags.kernels == "portable",
                           .device_index = flags.device_index};
  ASSIGN_OR_RETURN(device.device, ParseDevice(flags.device));
  return device;
}

// Special tokens are left out: the sizes of one family name their spare ones differently.
absl::Status CheckSameTokens(const Tokenizer& served, const Tokenizer& draft) {
  for (int32_t id = 0; id < std::min(served.size(), draft.size()); ++id) {
    if (served.Bytes(id) == draft.Bytes(id) || served.IsSpecial(id) || draft.IsSpecial(id))
      continue;
    return InvalidArgument("it has another tokenizer: its token %d is \"%s\", not \"%s\"", id,
                           absl::CEscape(std::string(draft.Bytes(id))),
                           absl::CEscape(std::string(served.Bytes(id))));
  }
  return absl::OkStatus();
}

void Judge(const QualityReport& report, ServedAdapter& adapter) {
  adapter.quality = std::make_shared<QualityReport>(report);
  if (report.passed()) return;
  adapter.index = nullptr;
  adapter.failure =
      absl::StrFormat("adapter \"%s\" is disabled, since it failed its quality check (%s): %s",
                      adapter.name, report.failed_stage, report.failure);
}

}  // namespace

absl::StatusOr<std::string> BuildFingerprint() {
  ASSIGN_OR_RETURN(const auto program, MappedFile::Open("/proc/self/exe"));
  Digest digest;
  digest.Add(program->bytes());
  return digest.Hex();
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Load(const WorkerFlags& flags,
                                                       const BackendOpener& open,
                                                       RankGroup* group) {
  ASSIGN_OR_RETURN(BackendOptions device, DeviceOptions(flags));
  std::unique_ptr<Replica> replica(new Replica(group));
  RETURN_IF_ERROR(replica->LoadOn(device, flags, open));
  const std::optional<QualityReport> tuned = replica->quality_;
  if (replica->device_.kernels == "portable" || !tuned || !tuned->may_blame_kernels()) {
    return replica;
  }

  const std::string reason =
      absl::StrFormat("the %s kernels failed the quality check (%s): %s", replica->device_.kernels,
                      tuned->failed_stage, tuned->failure);
  Log(Severity::kWarning, "%s; trying the portable kernels, which are slower", reason);
  replica.reset(new Replica(group));  // Frees the device's memory.
  device.portable_kernels = true;
  RETURN_IF_ERROR(replica->LoadOn(device, flags, open));
  replica->kernel_fallback_ = reason;
  return replica;
}

absl::Status Replica::Follow(const WorkerFlags& flags, RankGroup& group) {
  ASSIGN_OR_RETURN(const BackendOptions device, DeviceOptions(flags));
  while (true) {  // Rank 0 may start again, with other kernels.
    Replica replica(&group);
    ASSIGN_OR_RETURN(replica.backend_, OpenShard(group, device));
    RETURN_IF_ERROR(replica.LoadModelFiles(flags, device));
    RETURN_IF_ERROR(parley::Follow(static_cast<ShardBackend&>(*replica.backend_)));
  }
}

absl::Status Replica::LoadOn(const BackendOptions& device, const WorkerFlags& flags,
                             const BackendOpener& open) {
  // First, so that a GPU which cannot be used is reported before a long download.
  if (group_ != nullptr) {
    ASSIGN_OR_RETURN(backend_, OpenShard<LeaderBackend>(*group_, device));
  } else {
    ASSIGN_OR_RETURN(backend_, open(device));
  }
  RETURN_IF_ERROR(LoadModelFiles(flags, device));
  RETURN_IF_ERROR(PlanSteps(flags));
  RETURN_IF_ERROR(Describe(flags));
  if (flags.skip_quality_check) {
    Log(Severity::kWarning, "skipping the quality check: nothing shows that replies make sense");
  } else {
    ASSIGN_OR_RETURN(quality_,
                     CheckQuality(model_, passages_, *backend_, plan_.limits, plan_.num_pages));
  }
  ListAdapters();
  return absl::OkStatus();
}

absl::Status Replica::LoadModelFiles(const WorkerFlags& flags, const BackendOptions& device) {
  const bool needs_weights = !flags.random_weights && flags.weights.empty();
  ASSIGN_OR_RETURN(
      const std::filesystem::path folder,
      ResolveModel(flags.model, needs_weights ? ModelFiles::kAll : ModelFiles::kWithoutWeights));
  RETURN_IF_ERROR(LoadText(flags, folder));
  ASSIGN_OR_RETURN(passages_, ReadPassages(tokenizer_.get(), flags.quality_text));
  return LoadWeights(flags, folder, device);
}

absl::Status Replica::LoadText(const WorkerFlags& flags, const std::filesystem::path& folder) {
  auto tokenizer = Tokenizer::Load(flags.tokenizer.empty() ? folder.string() : flags.tokenizer);
  if (absl::IsNotFound(tokenizer.status()) && flags.random_weights && flags.tokenizer.empty() &&
      flags.chat_template.empty()) {
    Log(Severity::kInfo, "there is no tokenizer, so requests must send token_ids");
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(tokenizer_, std::move(tokenizer));
  auto chat_template = ChatTemplate::Load(*tokenizer_, flags.chat_template);
  if (absl::IsNotFound(chat_template.status()) && flags.chat_template.empty()) {
    Log(Severity::kInfo, "there is no chat template, so requests must send prompt or token_ids");
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(chat_template_, std::move(chat_template));
  return absl::OkStatus();
}

absl::Status Replica::LoadWeights(const WorkerFlags& flags, const std::filesystem::path& folder,
                                  const BackendOptions& device) {
  LoadOptions options = {.weights_file = flags.weights,
                         .random_weights = flags.random_weights,
                         .max_context = flags.max_context};
  ASSIGN_OR_RETURN(options.quantization, ParseQuantizationRequest(flags.quantization));
  ASSIGN_OR_RETURN(options.adapters, ParseAdapterOptions(flags.adapters));
  if (flags.kv_cache_dtype == "fp8") {
    options.fp8_kv = Fp8KvOptions{device};
    // Without the user's own, so that the scales depend on nothing that the fingerprint lacks.
    for (const Passage& passage : passages_) {
      if (!passage.required) options.fp8_kv->passages.push_back(passage.tokens);
    }
  }
  if (!flags.skip_quality_check && (group_ == nullptr || group_->rank() == 0)) {
    options.checked_passage = passages_.empty() ? std::vector<int32_t>() : passages_[0].tokens;
  }
  ASSIGN_OR_RETURN(model_, group_ != nullptr
                               ? LoadShard(folder, options, static_cast<ShardBackend&>(*backend_))
                               : LoadModel(folder, options, *backend_));
  if (model_.extended_context > 0) {
    Log(Severity::kInfo,
        "using LongRoPE's short factors; a --max-context from %d to %d selects the long ones",
        model_.max_context + 1, model_.extended_context);
  }
  return absl::OkStatus();
}

absl::Status Replica::PlanSteps(const WorkerFlags& flags) {
  auto* leader = dynamic_cast<LeaderBackend*>(backend_.get());
  if (leader != nullptr) leader->StartLeading();
  if (!flags.draft_model.empty()) {
    RETURN_IF_ERROR(WithContext(LoadDraft(flags), "--draft-model " + flags.draft_model));
  }
  const bool loads_adapters = !flags.adapter_dir.empty();
  ASSIGN_OR_RETURN(
      plan_,
      PlanMemory(*backend_, {.model_context = model_.max_context,
                             .max_context = UnlessZero(flags.max_context),
                             .kv_cache_tokens = UnlessZero(flags.kv_cache_tokens),
                             .max_running = UnlessZero(flags.max_running),
                             .step_tokens = UnlessZero(flags.step_tokens),
                             .memory_share = flags.memory_percent / 100.0,
                             .spare_bytes = loads_adapters ? flags.adapter_mib * kMib : 0,
                             .spare_pages = loads_adapters ? kLongestPassage / kPageTokens : 0}));
  device_ = backend_->Info();
  ranks_ = {DescribeThisRank(device_)};
  if (leader != nullptr) {
    ASSIGN_OR_RETURN(ranks_, leader->DescribeRanks());
  }
  return absl::OkStatus();
}

absl::Status Replica::LoadDraft(const WorkerFlags& flags) {
  WorkerFlags own;
  own.model = flags.draft_model;
  own.quantization = flags.draft_quantization;
  own.device = flags.device;
  own.device_index = flags.device_index;
  own.kernels = flags.kernels;
  own.threads = flags.threads;
  own.random_weights = flags.random_weights;
  own.skip_quality_check = flags.skip_quality_check;
  own.kv_cache_tokens = flags.kv_cache_tokens;
  own.max_running = flags.max_running;
  own.step_tokens = flags.step_tokens;
  // A token's KV is about a quarter of the size in such a model, so both pools hold about as many.
  own.memory_percent = std::max(1, flags.memory_percent / 5);
  ASSIGN_OR_RETURN(draft_, Load(own));
  if (tokenizer_ && draft_->tokenizer_) {
    RETURN_IF_ERROR(CheckSameTokens(*tokenizer_, *draft_->tokenizer_));
  }
  Log(Severity::kInfo, "the draft model is %s", draft_->Summary());
  return draft_->Verdict();
}

absl::Status Replica::Describe(const WorkerFlags& flags) {
  served_ = {.name = flags.ServedName(),
             .tokenizer = tokenizer_.get(),
             .chat_template = chat_template_.get(),
             .vocab_size = model_.vocab_size,
             .max_context = plan_.limits.max_context,
             .end_tokens = model_.end_tokens,
             .default_sampling = model_.default_sampling};
  // Fine-tunes often name their end-of-turn token in the tokenizer's config alone.
  std::vector<int32_t>& ends = served_.end_tokens;
  if (const std::optional<int32_t> eos = tokenizer_ ? tokenizer_->eos_id() : std::nullopt;
      eos && *eos < model_.vocab_size && std::count(ends.begin(), ends.end(), *eos) == 0) {
    ends.push_back(*eos);
  }
  if (chat_template_) served_.reply_style = ReplyStyle::Of(*chat_template_, *tokenizer_);
  if (tokenizer_) {
    grammars_ = std::make_unique<GrammarCache>(grammar::GrammarVocabulary{
        tokenizer_.get(), model_.vocab_size, ends, served_.reply_style.special_markers});
    served_.grammars = grammars_.get();
  }

  StableHash hash;
  hash.Add("weights", model_.Fingerprint());
  hash.Add("tokenizer", tokenizer_ ? tokenizer_->fingerprint() : "");
  served_.model_fingerprint = hash.Hex();
  ASSIGN_OR_RETURN(const std::string build, BuildFingerprint());
  hash.Add("build", build).Add("device", device_.type).Add("kernels", device_.kernels);
  hash.Add("ranks", std::to_string(ranks_.size()));
  served_.fingerprint = hash.Hex();
  return absl::OkStatus();
}

void Replica::ListAdapters() {
  for (int32_t i = 0; i < std::ssize(model_.adapters); ++i) {
    const auto& [name, kind, fingerprint] = model_.adapters[i];
    ServedAdapter adapter = {.name = name,
                             .kind = kind,
                             .fingerprint = fingerprint,
                             .index = std::make_shared<int32_t>(i)};
    if (quality_ && i < std::ssize(quality_->adapters)) Judge(quality_->adapters[i], adapter);
    if (!adapter.index) Log(Severity::kWarning, "%s", adapter.failure);
    served_.adapters->Put(std::move(adapter));
  }
}

absl::Status Replica::CheckWhileServing(const AdapterOption& option, ServedAdapter& adapter) const {
  // As at start-up, a base model that failed, as random weights do, is no measure for an adapter.
  if (!quality_ || !quality_->passed()) return absl::OkStatus();
  const Workbench bench = {.borrow = [&](Workbench::Use use) { return engine_->Borrow(use); },
                           .first_page = plan_.num_pages,
                           .context = std::min(plan_.limits.max_context, kLongestPassage),
                           .step_rows = std::min(plan_.limits.rows, plan_.limits.samples)};
  ASSIGN_OR_RETURN(
      const QualityReport report,
      CheckAdapterQuality(model_, passages_, *quality_, {option, *adapter.index}, bench));
  Judge(report, adapter);
  return absl::OkStatus();
}

absl::Status Replica::Verdict() const {
  if (!quality_ || quality_->passed() || model_.options.random_weights) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "%s failed its quality check (%s): %s",
               served_.name, quality_->failed_stage, quality_->failure);
}

int64_t Replica::ClippedKvValues() const {
  return model_.kv_scales.empty() ? 0 : backend_->Info().clipped_kv_values;
}

std::string Replica::Summary() const {
  return absl::StrFormat(
      "%s (%s, %.1f million parameters, %s) on %s with %s kernels; contexts of up to %d tokens, in "
      "a KV cache of %d",
      served_.name, model_.family, model_.parameters / 1e6, model_.quantization.Describe(),
      ranks_.size() == 1 ? device_.name
                         : absl::StrFormat("%d ranks of %s", ranks_.size(), device_.name),
      device_.kernels, served_.max_context, int64_t{plan_.num_pages} * kPageTokens);
}

absl::Status Replica::StartEngine(const WorkerFlags& flags,
                                  std::function<void(const absl::Status&)> on_fatal_error) {
  EngineOptions options = {.vocab_size = model_.vocab_size,
                           .max_queued = flags.max_queued,
                           .tiers = {.disk_folder = flags.kv_disk_dir,
                                     .disk_bytes = flags.kv_disk_mib * kMib,
                                     .fingerprint = served_.fingerprint},
                           .on_fatal_error = std::move(on_fatal_error)};
  // Random weights answer with loops, and guessing those would flatter a benchmark.
  if (flags.speculation == "on" ||
      (flags.speculation == "auto" && (draft_ || !flags.random_weights))) {
    options.speculation = Speculation::kWhereItPays;
  }
  if (draft_)
    options.draft_model = {draft_->backend_.get(), draft_->plan_, draft_->model_.vocab_size};
  if (flags.kv_host_mib >= 0) options.tiers.host_bytes = flags.kv_host_mib * kMib;
  ASSIGN_OR_RETURN(engine_, Engine::Start(*backend_, plan_, std::move(options)));
  served_.engine = engine_.get();
  if (group_ != nullptr) group_->watchdog().EndStartUp();
  return absl::OkStatus();
}

}  // namespace parley
