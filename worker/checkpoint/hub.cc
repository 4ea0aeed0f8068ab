#include "worker/checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <future>
#include <map>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/log.h"
#include "common/status.h"
#include "worker/checkpoint/blob_download.h"
#include "worker/checkpoint/http_get.h"
#include "worker/checkpoint/settings.h"
#include "worker/checkpoint/weight_files.h"

namespace parley {
namespace {

namespace fs = std::filesystem;

constexpr int kListingStallSeconds = 10;
constexpr size_t kMaxListingBytes = 64 << 20;
constexpr size_t kParallelDownloads = 4;
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

constexpr char kTemplatesFolder[] = "additional_chat_templates";
constexpr char kToolTemplate[] = "additional_chat_templates/tool_use.jinja";
constexpr const char* kSmallFiles[] = {"generation_config.json", "quantize_config.json",
                                       "quant_config.json",      "hf_quant_config.json",
                                       "tokenizer.json",         "tokenizer_config.json",
                                       "added_tokens.json",      "special_tokens_map.json",
                                       "chat_template.jinja",    kToolTemplate};
// Needed only where there is no tokenizer.json.
constexpr const char* kOlderTokenizerFiles[] = {"vocab.json", "merges.txt", "tokenizer.model"};

std::string Variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

fs::path PathVariable(const char* name, const fs::path& fallback) {
  const std::string value = Variable(name, fallback.string());
  return value.starts_with("~/") ? Variable("HOME") + value.substr(1) : value;
}

// Empty if the file cannot be read.
std::string FirstWordOf(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

bool IsHex(const std::string& text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// Such a name is safe in a URL and in a path.
bool IsHubName(const std::string& name, size_t max_parts) {
  const std::vector<std::string> parts = absl::StrSplit(name, '/');
  return parts.size() <= max_parts && std::all_of(parts.begin(), parts.end(), [](const auto& part) {
           return !part.empty() && part[0] != '.' &&
                  std::all_of(part.begin(), part.end(), [](char c) {
                    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
                  });
         });
}

absl::Status MakeFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? absl::ErrnoToStatus(error.value(), folder.string()) : absl::OkStatus();
}

// Replaces `path` in one step by what `create` makes at the path it is given.
absl::Status Publish(const fs::path& path, absl::FunctionRef<bool(const fs::path&)> create) {
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  const fs::path draft = absl::StrFormat("%s.%x.draft", path.string(), std::random_device()());
  if (create(draft) && rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();
  absl::Status status = absl::ErrnoToStatus(errno, path.string());
  unlink(draft.c_str());
  return status;
}

// One revision of one model, on the hub and in the cache.
class Repository {
 public:
  Repository(const HubSettings& settings, std::string name, std::string revision, ModelFiles files)
      : settings_(settings),
        name_(std::move(name)),
        revision_(std::move(revision)),
        with_weights_(files == ModelFiles::kAll),
        cache_name_("models--" + absl::StrReplaceAll(name_, {{"/", "--"}})),
        root_(settings.cache / cache_name_) {}

  bool pinned() const { return IsHex(revision_, kSha1Digits); }

  absl::StatusOr<fs::path> FindCached() const {
    const std::string commit = pinned() ? revision_ : FirstWordOf(root_ / "refs" / revision_);
    fs::path snapshot = root_ / "snapshots" / commit;
    std::error_code error;
    if (!IsHex(commit, kSha1Digits) || !fs::exists(snapshot / "config.json", error)) {
      return Error(absl::StatusCode::kNotFound, "it is not in %s", settings_.cache.string());
    }
    if (!with_weights_) return snapshot;
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(snapshot));
    ASSIGN_OR_RETURN(const std::string weights_file, ChooseWeightsFile(names));
    ASSIGN_OR_RETURN(const std::vector<std::string> shards, ListShards(snapshot / weights_file));
    for (const std::string& shard : shards) {
      if (!fs::exists(snapshot / shard, error)) {
        return Error(absl::StatusCode::kNotFound, "the cached copy lacks %s", shard);
      }
    }
    return snapshot;
  }

  // The weights come last, so a snapshot that has them has everything.
  absl::StatusOr<fs::path> Download() {
    RETURN_IF_ERROR(ReadListing());
    RETURN_IF_ERROR(FetchFile("config.json"));
    std::vector<std::string> wanted(std::begin(kSmallFiles), std::end(kSmallFiles));
    if (!listing_.contains("tokenizer.json")) {
      wanted.insert(wanted.end(), std::begin(kOlderTokenizerFiles), std::end(kOlderTokenizerFiles));
    }
    std::erase_if(wanted, [&](const std::string& name) { return !listing_.contains(name); });
    RETURN_IF_ERROR(FetchFiles(wanted));
    if (with_weights_) RETURN_IF_ERROR(FetchWeights());

    const fs::path ref = root_ / "refs" / revision_;
    if (!pinned() && FirstWordOf(ref) != commit_) {
      RETURN_IF_ERROR(Publish(ref, [&](const fs::path& draft) {
        return (std::ofstream(draft) << commit_ << std::flush).good();
      }));
    }
    return Snapshot();
  }

 private:
  struct ListedFile {
    int64_t size = 0;
    std::string hash;
  };

  fs::path Snapshot() const { return root_ / "snapshots" / commit_; }

  // Says what the user can do about the hub's refusal.
  absl::Status Explain(const absl::Status& status) const {
    if (absl::IsNotFound(status)) {
      return Error(status.code(), "%s has no such model or revision (%s)", settings_.endpoint,
                   status.message());
    }
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
      return Error(status.code(),
                   "%s refused access (%s). Check the name; if the model is gated or private, get "
                   "access at %s/%s and %s",
                   settings_.endpoint, status.message(), settings_.endpoint, name_,
                   settings_.token.empty() ? "set HF_TOKEN" : "check that HF_TOKEN is valid");
    }
    return WithContext(status, settings_.endpoint);
  }

  // The reply is the value of the key "reply", since it may be a list.
  absl::StatusOr<Settings> Ask(const std::string& what) const {
    std::string body = R"({"reply":)";
    RETURN_IF_ERROR(Explain(HttpGet({settings_.endpoint + "/api/models/" + name_ + what,
                                     settings_.token, 0, kListingStallSeconds},
                                    [&](std::string_view piece) {
                                      body += piece;
                                      return body.size() > kMaxListingBytes
                                                 ? absl::UnavailableError("the listing is too long")
                                                 : absl::OkStatus();
                                    })));
    ASSIGN_OR_RETURN(const Settings reply, Settings::Parse(body + "}", "the hub's listing"));
    return reply["reply"];
  }

  absl::Status ReadListing() {
    ASSIGN_OR_RETURN(const Settings model, Ask("/revision/" + EscapeUrlPart(revision_)));
    commit_ = model["sha"].Text();
    if (!IsHex(commit_, kSha1Digits)) model["sha"].Refuse("it must be a commit's hash");
    RETURN_IF_ERROR(model.status());
    return ReadTree("");
  }

  absl::Status ReadTree(const std::string& place) {
    ASSIGN_OR_RETURN(const Settings tree, Ask("/tree/" + commit_ + place));
    for (const Settings& file : tree.List()) {
      const std::string name = file["path"].Text();
      if (place.empty() && name == kTemplatesFolder) RETURN_IF_ERROR(ReadTree("/" + name));
      const bool usable = IsPlainFileName(name) || name == kToolTemplate;
      if (file["type"].Text() != "file" || !usable) continue;
      listing_[name] = {file["size"].Integer(0, int64_t{1} << 48),
                        file["lfs"]["oid"].Or(file["oid"]).Text()};
    }
    return tree.status();
  }

  absl::Status FetchFile(const std::string& name) const {
    const auto listed = listing_.find(name);
    if (listed == listing_.end()) return InvalidArgument("the model has no %s", name);
    const auto& [size, hash] = listed->second;
    const fs::path link = Snapshot() / name;
    if (std::error_code error; fs::file_size(link, error) == size) return absl::OkStatus();
    if (!IsHex(hash, kSha1Digits) && !IsHex(hash, kSha256Digits)) {
      return Explain(absl::PermissionDeniedError("the hash of " + name + " is hidden"));
    }
    const std::string url_path = name == kToolTemplate ? name : EscapeUrlPart(name);
    const Blob blob{
        .name = name_ + "/" + name,
        .url = absl::StrFormat("%s/%s/resolve/%s/%s", settings_.endpoint, name_, commit_, url_path),
        .size = size,
        .hash = hash,
        .path = root_ / "blobs" / hash,
        .lock_path = settings_.cache / ".locks" / cache_name_ / (hash + ".lock")};
    RETURN_IF_ERROR(MakeFolder(blob.path.parent_path()));
    RETURN_IF_ERROR(MakeFolder(blob.lock_path.parent_path()));
    RETURN_IF_ERROR(WithContext(Explain(DownloadBlob(blob, settings_.token)), name));
    return Publish(link, [&](const fs::path& draft) {
      const fs::path target = blob.path.lexically_relative(link.parent_path());
      return symlink(target.c_str(), draft.c_str()) == 0;
    });
  }

  absl::Status FetchFiles(const std::vector<std::string>& names) const {
    std::atomic<size_t> next = 0;
    const auto fetch_some = [&] {
      absl::Status status;
      for (size_t i = next++; i < names.size(); i = next++) {
        status = FetchFile(names[i]);
        if (!status.ok()) next = names.size();
      }
      return status;
    };
    std::vector<std::future<absl::Status>> threads(std::min(kParallelDownloads, names.size()));
    for (auto& thread : threads) thread = std::async(std::launch::async, fetch_some);
    absl::Status status;
    for (auto& thread : threads) status.Update(thread.get());
    return status;
  }

  absl::Status FetchWeights() const {
    std::vector<std::string> names;
    names.reserve(listing_.size());
    for (const auto& [name, file] : listing_) names.push_back(name);
    ASSIGN_OR_RETURN(const std::string weights_file, ChooseWeightsFile(names));
    RETURN_IF_ERROR(FetchFile(weights_file));
    ASSIGN_OR_RETURN(const std::vector<std::string> shards, ListShards(Snapshot() / weights_file));
    return FetchFiles(shards);
  }

  const HubSettings& settings_;
  const std::string name_;
  const std::string revision_;
  const bool with_weights_;
  const std::string cache_name_;
  const fs::path root_;
  std::string commit_;
  std::map<std::string, ListedFile> listing_;
};

absl::StatusOr<fs::path> Resolve(Repository& repository, bool offline) {
  absl::StatusOr<fs::path> cached = repository.FindCached();
  if (offline) {
    RETURN_IF_ERROR(WithContext(cached.status(), "HF_HUB_OFFLINE is set"));
    return cached;
  }
  absl::StatusOr<fs::path> fresh = repository.Download();
  if (fresh.ok() || !cached.ok()) return fresh;
  Log(Severity::kWarning, "using the cached %s: %s", cached->string(), fresh.status().message());
  return cached;
}

}  // namespace

HubSettings HubSettings::FromEnvironment() {
  const fs::path home =
      PathVariable("HF_HOME", PathVariable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  HubSettings settings{.endpoint = Variable("HF_ENDPOINT", "https://huggingface.co"),
                       .cache = PathVariable("HF_HUB_CACHE", home / "hub"),
                       .token = Variable("HF_TOKEN")};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  absl::StripAsciiWhitespace(&settings.token);
  if (settings.token.empty()) {
    settings.token = FirstWordOf(PathVariable("HF_TOKEN_PATH", home / "token"));
  }
  const std::string offline = absl::AsciiStrToLower(Variable("HF_HUB_OFFLINE"));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  return settings;
}

absl::StatusOr<fs::path> ResolveModel(const std::string& model, ModelFiles files,
                                      const HubSettings& settings) {
  std::error_code error;
  if (fs::is_directory(model, error)) return fs::path(model);
  if (fs::exists(model, error)) {
    return InvalidArgument(
        "%s is a file; give the folder that holds config.json, and the file with --weights", model);
  }
  const size_t at = model.find('@');
  const std::string name = model.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : model.substr(at + 1);
  if (!IsHubName(name, 2) || !IsHubName(revision, 8)) {
    return Error(absl::StatusCode::kNotFound,
                 "\"%s\" is neither a folder nor a Hugging Face name such as owner/model", model);
  }
  Repository repository(settings, name, revision, files);
  absl::StatusOr<fs::path> folder = Resolve(repository, settings.offline);
  RETURN_IF_ERROR(WithContext(folder.status(), "cannot get " + model + " (not a folder here)"));
  return folder;
}

}  // namespace parley
