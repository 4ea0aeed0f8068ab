#include "gateway/fleet.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/log.h"
#include "common/status.h"

namespace parley {
namespace {

using View = ReplicaLink::View;

// Long enough for every replica that is up to answer, so that gateways adopt the same store.
constexpr absl::Duration kStoreSurveyTime = absl::Milliseconds(500);

bool IsReady(const View& view) { return view.state == v1::REPLICA_STATE_READY; }

// The name that `asked` stands for.
absl::StatusOr<std::string> FindModel(const std::string& asked, std::span<const View> views) {
  std::set<std::string> models;
  int silent = 0;
  for (const View& view : views) {
    if (view.report->model().empty()) {
      ++silent;
    } else if (view.report->model() == asked) {
      return asked;
    } else {
      models.insert(view.report->model());
    }
  }
  if (models.empty()) return absl::UnavailableError("no replica has answered yet");
  if (asked.empty() && models.size() == 1) return *models.begin();
  const std::string served = absl::StrJoin(models, ", ");
  if (asked.empty()) return InvalidArgument("model is empty; it must be one of: %s", served);
  if (silent > 0) {
    return Error(absl::StatusCode::kUnavailable,
                 "no replica of model \"%.200s\" is known, but %d have not answered yet; the "
                 "others serve: %s",
                 asked, silent, served);
  }
  return Error(absl::StatusCode::kNotFound, "there is no model \"%.200s\"; these are served: %s",
               asked, served);
}

// Empty unless the replica serves that adapter.
std::string_view AdapterFingerprint(const View& view, const std::string& name) {
  for (const v1::Adapter& adapter : view.report->adapters()) {
    if (adapter.name() == name && !adapter.disabled()) return adapter.fingerprint();
  }
  return {};
}

// Returns why a replica cannot take a call, or null.
const char* Obstacle(const View& view, const Route& route, const std::string& store_id) {
  if (view.state == v1::REPLICA_STATE_LOADING) return "loading";
  if (view.state == v1::REPLICA_STATE_DRAINING && !route.during_drain) return "draining";
  if (view.report->state() == v1::REPLICA_STATE_EXCLUDED) return "failed";
  if (view.state == v1::REPLICA_STATE_EXCLUDED) return "on another session store";
  if (!IsReady(view) && view.state != v1::REPLICA_STATE_DRAINING) return "unreachable";
  if (route.needs_store && (store_id.empty() || view.report->store_id() != store_id)) {
    return "not yet connected to the session store";
  }
  if (!route.model_fingerprint.empty() &&
      view.report->model_fingerprint() != route.model_fingerprint) {
    return "running other weights than this reply began with";
  }
  for (const auto& [name, fingerprint] : route.adapter_fingerprints) {
    if (AdapterFingerprint(view, name) != fingerprint) {
      return "running other adapters than this reply began with";
    }
  }
  return nullptr;
}

}  // namespace

void Fleet::SetAddresses(const std::vector<Address>& addresses) {
  std::map<std::string, std::shared_ptr<ReplicaLink>> old;
  {
    const absl::MutexLock lock(&mu_);
    for (const auto& link : std::exchange(links_, {})) old[link->address()] = link;
    for (const Address& address : addresses) {
      const auto kept = old.extract(address.ToString());
      links_.push_back(kept ? kept.mapped()
                            : std::make_shared<ReplicaLink>(address, options_, guard_));
    }
  }
  for (const auto& [address, link] : old) link->Retire();
}

bool Fleet::Tick() {
  std::vector<std::shared_ptr<ReplicaLink>> links;
  std::vector<std::function<void()>> tasks;
  bool ready = false;
  {
    const absl::MutexLock lock(&mu_);
    links = links_;
    tasks.swap(deferred_);
    ready = std::ranges::any_of(Survey(), IsReady);
  }
  for (const auto& link : links) link->Refresh();
  for (const auto& task : tasks) task();
  return ready;
}

void Fleet::Defer(std::function<void()> task) {
  const absl::MutexLock lock(&mu_);
  deferred_.push_back(std::move(task));
}

std::vector<View> Fleet::Survey() {
  std::vector<View> views;
  views.reserve(links_.size());
  for (const auto& link : links_) views.push_back(link->Look());
  AdoptStore(views);
  for (View& view : views) {
    const std::string& store_id = view.report->store_id();
    if (IsReady(view) && !store_id.empty() && store_id != store_id_) {
      view.state = store_id_.empty() ? v1::REPLICA_STATE_LOADING : v1::REPLICA_STATE_EXCLUDED;
    }
  }
  return views;
}

void Fleet::AdoptStore(std::span<const View> views) {
  std::map<std::string, int> replicas_by_store;
  int named = 0;
  for (const View& view : views) {
    const std::string& store_id = view.report->store_id();
    // A replica that is away, or is starting again, keeps its store in use: its sessions must not
    // turn into NOT_FOUND on another.
    if (!store_id_.empty() && store_id == store_id_) return;
    if (store_id.empty()) continue;
    ++replicas_by_store[store_id];
    ++named;
  }
  if (named == 0) return;
  if (named < views.size()) {
    if (!store_id_.empty()) return;
    adopt_by_ = std::min(adopt_by_, absl::Now() + kStoreSurveyTime);
    if (absl::Now() < adopt_by_) return;
  }
  const auto most = std::ranges::max_element(replicas_by_store, {},
                                             [](const auto& entry) { return entry.second; });
  if (!store_id_.empty()) {
    Log(Severity::kWarning, "no replica uses session store %s any more; now using %s", store_id_,
        most->first);
  }
  store_id_ = most->first;
}

absl::StatusOr<Fleet::Target> Fleet::Pick(const Route& route,
                                          std::span<const std::shared_ptr<ReplicaLink>> avoid) {
  const absl::MutexLock lock(&mu_);
  const std::vector<View> views = Survey();
  const bool required = route.model_rule == Route::ModelRule::kRequired;
  std::string model = route.model;
  if (required) {
    ASSIGN_OR_RETURN(model, FindModel(route.model, views));
  }

  // A call for an adapter that no replica may have goes to any, to be told why.
  const auto may_have_adapter = [&](const View& view) {
    return view.report->model() == model && (view.state == v1::REPLICA_STATE_LOADING ||
                                             !AdapterFingerprint(view, route.adapter).empty());
  };
  const bool by_adapter = !route.adapter.empty() && std::ranges::any_of(views, may_have_adapter);

  std::vector<size_t> usable;
  std::map<std::string, int> obstacles;
  for (size_t i = 0; i < views.size(); ++i) {
    if (required && views[i].report->model() != model) continue;
    if (const char* obstacle = Obstacle(views[i], route, store_id_)) {
      ++obstacles[obstacle];
    } else if (by_adapter && !may_have_adapter(views[i])) {
      ++obstacles["without that adapter"];
    } else if (std::ranges::find(avoid, links_[i]) == avoid.end()) {
      usable.push_back(i);
    }
  }
  if (usable.empty()) {
    std::string message = "no replica is ready";
    for (const auto& [obstacle, count] : obstacles) {
      absl::StrAppendFormat(&message, "; %d %s", count, obstacle);
    }
    return absl::UnavailableError(message);
  }
  const auto other_model = [&](size_t i) { return views[i].report->model() != model; };
  if (!std::ranges::all_of(usable, other_model)) std::erase_if(usable, other_model);
  const auto fixed = [&](size_t i) { return views[i].report->adapter_revision() == 0; };
  if (route.changes_adapters && !std::ranges::all_of(usable, fixed)) std::erase_if(usable, fixed);

  std::vector<Candidate> candidates;
  candidates.reserve(usable.size());
  for (const size_t i : usable) candidates.push_back(views[i].candidate);
  const size_t chosen = usable[Choose(route.placement, candidates)];
  return Target{links_[chosen], views[chosen].report};
}

bool Fleet::ServesOneModel() {
  const absl::MutexLock lock(&mu_);
  const std::vector<View> views = Survey();
  const auto same = [](const v1::Adapter& a, const v1::Adapter& b) {
    // One that was loaded while serving may go at any time, so a stream must know if it is its own.
    return a.name() == b.name() && a.disabled() == b.disabled() && a.path().empty();
  };
  return std::ranges::all_of(views, [&](const View& view) {
    const v1::Replica& first = *views[0].report;
    return view.report->model() == first.model() &&
           std::ranges::equal(view.report->adapters(), first.adapters(), same);
  });
}

void Fleet::Describe(v1::GetStatusResponse* response, std::function<void()> done) {
  std::vector<std::shared_ptr<ReplicaLink>> links;
  {
    const absl::MutexLock lock(&mu_);
    links = links_;
  }
  const auto waiting = std::make_shared<std::atomic<size_t>>(links.size() + 1);
  const auto arrive = [this, response, waiting, done = std::move(done)] {
    if (--*waiting > 0) return;
    FillStatus(response);
    done();
  };
  for (const auto& link : links) link->Poll(arrive);
  arrive();
}

void Fleet::FillStatus(v1::GetStatusResponse* response) {
  const absl::MutexLock lock(&mu_);
  const std::vector<View> views = Survey();
  for (size_t i = 0; i < views.size(); ++i) {
    v1::Replica& replica = *response->add_replicas() = links_[i]->Describe();
    if (replica.state() != v1::REPLICA_STATE_READY) continue;
    replica.set_state(views[i].state);
    if (views[i].state == v1::REPLICA_STATE_EXCLUDED) {
      replica.set_detail(absl::StrFormat(
          "its session store is %s, and this gateway's is %s; give every replica the same --store",
          replica.store_id(), store_id_));
    }
  }
}

}  // namespace parley
