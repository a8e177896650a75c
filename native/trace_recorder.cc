// A bounded, thread-safe log of what happened to each request, dumped as Chrome trace events.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace shardserve {
namespace {

namespace ffi = tvm::ffi;

constexpr std::string_view kStart = "start ";
constexpr std::string_view kFinish = "finish ";

// The events of one request.
struct Lane {
  struct Tally {
    int64_t count = 0;
    int64_t last_index = -1;
  };

  std::string request_id;
  int64_t first_index;
  int64_t kept = 0;
  std::map<std::string, Tally, std::less<>> tallies;
};

struct Event {
  std::shared_ptr<Lane> lane;
  const std::string* text;  // a key of the lane's tallies
  int64_t repeat;
  int64_t microseconds;
  int64_t start_index;  // of the event that this one finishes, or -1
};

std::string Quoted(const std::string& text) { return ffi::json::Stringify(ffi::String(text)); }

std::string ToJson(const Event& event) {
  std::string_view name = *event.text;
  const char* phase = "i";
  if (name.starts_with(kStart)) {
    phase = "B";
    name.remove_prefix(kStart.size());
  } else if (name.starts_with(kFinish)) {
    phase = "E";
    name.remove_prefix(kFinish.size());
  }
  return "{\"name\":" + Quoted(std::string(name) + " (" + std::to_string(event.repeat) + ")") + ",\"ph\":\"" + phase +
         "\",\"ts\":" + std::to_string(event.microseconds) + ",\"pid\":1,\"tid\":" + Quoted(event.lane->request_id) +
         "}";
}

class EventTraceRecorder : public ffi::Object {
 public:
  explicit EventTraceRecorder(int64_t capacity) : capacity_(capacity) {
    TVM_FFI_CHECK(capacity > 0, ValueError) << "a recorder needs room for at least one event";
  }

  void AddEvent(const ffi::Array<ffi::String>& request_ids, const std::string& text) {
    const std::string start = text.starts_with(kFinish) ? std::string(kStart) + text.substr(kFinish.size()) : "";
    std::lock_guard lock(mutex_);
    // Wall time lets processes share a timeline. It is never allowed to run backwards.
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    clock_ = std::max<int64_t>(clock_, std::chrono::duration_cast<std::chrono::microseconds>(now).count());
    for (const ffi::String& request_id : request_ids) {
      Append(request_id, text, start);
      if (std::ssize(events_) > capacity_) DropOldest();
    }
  }

  ffi::String DumpJson() {
    std::vector<Event> events = WholeEvents();
    std::stable_sort(events.begin(), events.end(),
                     [](const Event& a, const Event& b) { return a.lane->first_index < b.lane->first_index; });
    std::string json = "[";
    for (const Event& event : events) {
      if (json.size() > 1) json += ',';
      json += ToJson(event);
    }
    return json + "]";
  }

  // A JSON list of [request id, start, finish] for the finished spans of one name, which may not nest in each other.
  ffi::String SpansJson(const std::string& name, const std::string& id_prefix, int64_t since_microseconds) {
    const std::string finish = std::string(kFinish) + name;
    std::vector<std::pair<Event, int64_t>> found;
    {
      std::lock_guard lock(mutex_);
      for (const Event& event : events_ | std::views::reverse) {
        if (event.microseconds < since_microseconds) break;
        if (event.start_index >= dropped_ && *event.text == finish && event.lane->request_id.starts_with(id_prefix)) {
          found.emplace_back(event, events_[event.start_index - dropped_].microseconds);
        }
      }
    }
    std::string json = "[";
    for (const auto& [event, start] : found | std::views::reverse) {
      if (json.size() > 1) json += ',';
      json += "[" + Quoted(event.lane->request_id) + "," + std::to_string(start) + "," +
              std::to_string(event.microseconds) + "]";
    }
    return json + "]";
  }

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("shardserve.EventTraceRecorder", EventTraceRecorder, ffi::Object);

 private:
  void Append(const std::string& request_id, const std::string& text, const std::string& start) {
    const int64_t index = dropped_ + std::ssize(events_);
    std::shared_ptr<Lane>& lane = lanes_[request_id];
    if (!lane) lane = std::make_shared<Lane>(Lane{request_id, index});
    auto& [key, tally] = *lane->tallies.try_emplace(text).first;
    const auto opened = start.empty() ? lane->tallies.end() : lane->tallies.find(start);
    const int64_t start_index = opened == lane->tallies.end() ? -1 : opened->second.last_index;
    events_.push_back({lane, &key, tally.count++, clock_, start_index});
    tally.last_index = index;
    ++lane->kept;
  }

  void DropOldest() {
    Lane& lane = *events_.front().lane;
    if (--lane.kept == 0) lanes_.erase(lane.request_id);
    events_.pop_front();
    ++dropped_;
  }

  // Leaves out each finish whose start has been dropped. A copy, so that formatting holds up no writer.
  std::vector<Event> WholeEvents() {
    std::lock_guard lock(mutex_);
    std::vector<Event> whole;
    std::copy_if(events_.begin(), events_.end(), std::back_inserter(whole), [this](const Event& event) {
      return !event.text->starts_with(kFinish) || event.start_index >= dropped_;
    });
    return whole;
  }

  const int64_t capacity_;
  std::mutex mutex_;
  std::deque<Event> events_;
  std::unordered_map<std::string, std::shared_ptr<Lane>> lanes_;
  int64_t dropped_ = 0;
  int64_t clock_ = 0;
};

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<EventTraceRecorder>()
      .def(ffi::reflection::init<int64_t>())
      .def("_add_event", &EventTraceRecorder::AddEvent)
      .def("_dump_json", &EventTraceRecorder::DumpJson)
      .def("_spans_json", &EventTraceRecorder::SpansJson);
}

}  // namespace shardserve
