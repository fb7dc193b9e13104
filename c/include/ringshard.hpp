// ringshard for C++17: move-only handles, guards and typed templates over ringshard.h, whose comments hold here too.
//
// A failure throws ringshard::Error. The `try_` calls return nothing where a ring is empty or full, and throw for all else.
// A guard borrows its handle: end it before that handle's next call, move or destruction.

#ifndef RINGSHARD_HPP
#define RINGSHARD_HPP

#include <algorithm>
#include <chrono>
#include <exception>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "ringshard.h"

namespace ringshard {

using Timeout = std::chrono::nanoseconds;
inline constexpr Timeout forever = Timeout::max();

// Receive this to take a message of any type.
struct Any;

class Error : public std::runtime_error {
public:
    explicit Error(const rs_error &of)
        : runtime_error(of.message), status(of.status), peer_pid(of.peer_pid), peer_rank(of.peer_rank),
          may_be_served(of.may_be_served) {}

    rs_status status;
    uint32_t peer_pid;
    int32_t peer_rank;
    bool may_be_served;
};

struct Options : rs_options {
    Options(uint64_t with_flags = 0) : rs_options RS_OPTIONS { flags = with_flags; }
};

// T is a message or a number, or T[] for any number of them.
template <class T> rs_type *type_of() {
    if constexpr (std::is_same_v<T, Any>) {
        return nullptr;
    } else {
        return rs_types_of(static_cast<const std::remove_extent_t<T> *>(nullptr)) + std::is_array_v<T>;
    }
}

namespace detail {

inline void check(rs_status status) {
    if (status != RS_OK) throw Error(*rs_last_error());
}

inline bool went_ahead(rs_status status) {
    return status != RS_EMPTY && status != RS_FULL && (check(status), true);
}

inline int64_t ns(Timeout timeout) { return timeout == forever ? RS_FOREVER : std::max<int64_t>(timeout.count(), 0); }

template <auto end> struct Ender {
    template <class H> void operator()(H *handle) const { end(handle); }
};

template <class H, auto end> using Owned = std::unique_ptr<H, Ender<end>>;

// The last argument of `function`, which it fills.
template <class T, class F, class... A> T out(F function, A... arguments) {
    T value;
    check(function(arguments..., &value));
    return value;
}

template <class H, auto close> class Handle {
public:
    // Takes over a handle of the C library.
    explicit Handle(H *handle) : owned(handle) {}
    H *get() const { return owned.get(); }

private:
    Owned<H, close> owned;
};

template <class C> using Item = std::remove_cv_t<std::remove_pointer_t<decltype(std::data(std::declval<C &>()))>>;

}  // namespace detail

// A message that has been checked to be a T.
template <class T> class View {
    using Item = std::remove_extent_t<T>;

public:
    explicit View(const rs_message &of) : message(of) {}
    const Item *data() const { return static_cast<const Item *>(message.data); }
    size_t size() const { return message.size / sizeof(Item); }
    const Item *begin() const { return data(); }
    const Item *end() const { return data() + size(); }
    const Item &operator[](size_t index) const { return data()[index]; }
    const Item &operator*() const { return *data(); }
    const Item *operator->() const { return data(); }

    rs_message message;
};

template <> class View<Any> {
public:
    explicit View(const rs_message &of) : message(of) {}
    template <class T> bool is() const { return message.type_id == type_of<T>()->id; }
    template <class T> View<T> as() const && = delete;
    template <class T> View<T> as() const & { return detail::check(rs_message_check(&message, type_of<T>())), View<T>(message); }

    rs_message message;
};

// A message in its ring, which is released when this ends.
template <class T, class H = rs_receiver, auto release = rs_release> class Received : public View<T> {
public:
    Received(const rs_message &of, H *from) : View<T>(of), holder(from) {}
    Received(Received &&) = default;
    // The old guard would release the new message.
    Received &operator=(Received &&) = delete;

protected:
    detail::Owned<H, release> holder;
};

// Room in a ring, with stale bytes. Unless it is committed, nothing is sent.
template <class T> class Claim {
public:
    Claim(rs_sender *of, void *at, size_t items) : sender(of), start(static_cast<T *>(at)), count(items) {}
    Claim(Claim &&) = default;
    Claim &operator=(Claim &&) = delete;
    T *data() const { return start; }
    size_t size() const { return count; }
    T &operator[](size_t index) const { return start[index]; }
    T &operator*() const { return *start; }
    T *operator->() const { return start; }
    void commit() { commit(count); }
    void commit(size_t first) {
        detail::check(rs_commit(sender.get(), first > count ? SIZE_MAX : first * sizeof(T)));
        static_cast<void>(sender.release());
    }

private:
    detail::Owned<rs_sender, rs_abort> sender;
    T *start;
    size_t count;
};

struct Canceller : detail::Handle<rs_canceller, rs_canceller_close> {
    using Handle::Handle;
    void cancel() const noexcept { rs_cancel(get()); }
};

struct Sender : detail::Handle<rs_sender, rs_sender_close> {
    Sender(uint32_t kind, const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_sender *>(rs_sender_open, kind, name.c_str(), &options)) {}

    template <class T> void send(const T &message, Timeout timeout = forever) {
        detail::check(rs_send(get(), type_of<T>(), &message, sizeof message, detail::ns(timeout)));
    }
    template <class T> [[nodiscard]] bool try_send(const T &message) {
        return detail::went_ahead(rs_send(get(), type_of<T>(), &message, sizeof message, RS_NO_WAIT));
    }
    // Sends the items of a vector, an array or a span as one message.
    template <class C> void send_slice(const C &items, Timeout timeout = forever) {
        using T = detail::Item<const C>;
        detail::check(rs_send(get(), type_of<T[]>(), std::data(items), std::size(items) * sizeof(T), detail::ns(timeout)));
    }
    template <class T> [[nodiscard]] Claim<T> claim(size_t count = 1, Timeout timeout = forever) {
        size_t size = std::min(count, SIZE_MAX / sizeof(T)) * sizeof(T);
        return {get(), detail::out<void *>(rs_claim, get(), type_of<T[]>(), size, detail::ns(timeout)), count};
    }
    void wait_for_receivers(size_t count, Timeout timeout = forever) {
        detail::check(rs_sender_wait_for_receivers(get(), count, detail::ns(timeout)));
    }
    void check() { detail::check(rs_sender_check(get())); }
    int fd() { return detail::out<int>(rs_sender_fd, get()); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_sender_canceller, get())); }
};

struct Receiver : detail::Handle<rs_receiver, rs_receiver_close> {
    using Handle::Handle;
    Receiver(uint32_t kind, const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_receiver *>(rs_receiver_open, kind, name.c_str(), &options)) {}
    static Receiver catch_up(const std::string &folder, uint64_t sequence, const std::string &name, const Options &options = {}) {
        return Receiver(detail::out<rs_receiver *>(rs_recording_catch_up, folder.c_str(), sequence, name.c_str(), &options));
    }

    template <class T> Received<T> recv(Timeout timeout = forever) {
        return {detail::out<rs_message>(rs_recv, get(), type_of<T>(), detail::ns(timeout)), get()};
    }
    template <class T> std::optional<Received<T>> try_recv() {
        rs_message message;
        if (!detail::went_ahead(rs_recv(get(), type_of<T>(), RS_NO_WAIT, &message))) return std::nullopt;
        return Received<T>(message, get());
    }
    // Calls handler(View<T>) up to `max` times, and returns how often. The handler must be noexcept: an exception cannot end a batch.
    template <class T, class F> size_t recv_batch(size_t max, F handler, Timeout timeout = forever) {
        static_assert(std::is_nothrow_invocable_v<F &, View<T>>, "the handler must take a View<T>, and be noexcept");
        rs_handler call = [](void *context, const rs_message *message) { (*static_cast<F *>(context))(View<T>(*message)); };
        return detail::out<size_t>(rs_recv_batch, get(), type_of<T>(), max, detail::ns(timeout), call, &handler);
    }
    uint64_t skip_to_latest() { return detail::out<uint64_t>(rs_receiver_skip_to_latest, get()); }
    uint64_t missed() { return detail::out<uint64_t>(rs_receiver_missed, get()); }
    uint64_t sequence() { return detail::out<uint64_t>(rs_receiver_sequence, get()); }
    int fd() { return detail::out<int>(rs_receiver_fd, get()); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_receiver_canceller, get())); }
};

// Unless it is acknowledged, it is delivered again. It borrows nothing.
template <class T> struct Task : Received<T, rs_task, rs_task_close> {
    using Received<T, rs_task, rs_task_close>::Received;
    void ack() { detail::check(rs_task_ack(this->holder.release())); }
    uint32_t deliveries() const { return detail::out<uint32_t>(rs_task_deliveries, this->holder.get()); }
};

struct WorkReceiver : detail::Handle<rs_work_receiver, rs_work_receiver_close> {
    explicit WorkReceiver(const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_work_receiver *>(rs_work_receiver_open, name.c_str(), &options)) {}

    template <class T> [[nodiscard]] Task<T> recv(Timeout timeout = forever) {
        rs_message message;
        rs_task *task = detail::out<rs_task *>(rs_work_recv, get(), type_of<T>(), detail::ns(timeout), &message);
        return {message, task};
    }
    template <class T> [[nodiscard]] std::optional<Task<T>> try_recv() {
        rs_message message;
        rs_task *task;
        if (!detail::went_ahead(rs_work_recv(get(), type_of<T>(), RS_NO_WAIT, &message, &task))) return std::nullopt;
        return Task<T>(message, task);
    }
    int fd() { return detail::out<int>(rs_work_receiver_fd, get()); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_work_receiver_canceller, get())); }
};

template <class T> using Reply = Received<T, rs_client, rs_client_release>;

struct Client : detail::Handle<rs_client, rs_client_close> {
    explicit Client(const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_client *>(rs_client_open, name.c_str(), &options)) {}

    template <class R, class T> Reply<R> call(const T &request, Timeout timeout = forever) {
        return {detail::out<rs_message>(rs_call, get(), type_of<T>(), &request, sizeof request, type_of<R>(), detail::ns(timeout)), get()};
    }
    // Returns the request's id, which recv gives with the reply.
    template <class T> uint64_t send(const T &request, Timeout timeout = forever) {
        return detail::out<uint64_t>(rs_client_send, get(), type_of<T>(), &request, sizeof request, detail::ns(timeout));
    }
    template <class R> std::pair<uint64_t, Reply<R>> recv(Timeout timeout = forever) {
        rs_message reply;
        uint64_t request = detail::out<uint64_t>(rs_client_recv, get(), type_of<R>(), detail::ns(timeout), &reply);
        return {request, Reply<R>(reply, get())};
    }
    int fd() { return detail::out<int>(rs_client_fd, get()); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_client_canceller, get())); }
};

// Its server may reply while it lasts.
template <class T> struct Request : Received<T, rs_server, rs_server_release> {
    rs_caller caller;
};

struct Server : detail::Handle<rs_server, rs_server_close> {
    explicit Server(const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_server *>(rs_server_open, name.c_str(), &options)) {}

    template <class T> Request<T> recv(Timeout timeout = forever) {
        rs_message request;
        rs_caller caller = detail::out<rs_caller>(rs_server_recv, get(), type_of<T>(), detail::ns(timeout), &request);
        return {{request, get()}, caller};
    }
    template <class T> void reply(const rs_caller &to, const T &message, Timeout timeout = forever) {
        detail::check(rs_reply(get(), &to, type_of<T>(), &message, sizeof message, detail::ns(timeout)));
    }
    int fd() { return detail::out<int>(rs_server_fd, get()); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_server_canceller, get())); }
};

// Its data is any vector, array or span of numbers.
struct Group : detail::Handle<rs_group, rs_group_close> {
    using Handle::Handle;
    Group(const std::string &name, size_t size, int32_t rank = RS_ANY_RANK, const Options &options = {})
        : Handle(detail::out<rs_group *>(rs_group_open, name.c_str(), size, rank, &options)) {}
    static Group from_env(const Options &options = {}) {
        return Group(detail::out<rs_group *>(rs_group_open, nullptr, size_t{0}, RS_ANY_RANK, &options));
    }

    size_t rank() const { return place().first; }
    size_t size() const { return place().second; }
    void barrier() { detail::check(rs_barrier(get())); }
    void regroup() { detail::check(rs_regroup(get())); }
    template <class C> void broadcast(size_t root, C &data) { in_place(rs_broadcast, data, root); }
    template <class C> void all_reduce(uint32_t how, C &data) { in_place(rs_all_reduce, data, how); }
    template <class C> void reduce(size_t root, uint32_t how, C &data) { in_place(rs_reduce, data, root, how); }
    template <class C> void send(size_t to, const C &data) { in_place(rs_group_send, data, to); }
    template <class C> void recv(size_t from, C &data) { in_place(rs_group_recv, data, from); }
    template <class I, class O> void gather(size_t root, const I &input, O &output) { across(rs_gather, input, output, root); }
    template <class I, class O> void all_gather(const I &input, O &output) { across(rs_all_gather, input, output); }
    template <class I, class O> void all_to_all(const I &input, O &output) { across(rs_all_to_all, input, output); }
    template <class I, class O> void reduce_scatter(uint32_t how, const I &input, O &output) { across(rs_reduce_scatter, input, output, how); }
    template <class C, class T = detail::Item<const C>> View<T[]> scatter(size_t root, const C &data) {
        const void *part;
        size_t count = detail::out<size_t>(rs_scatter, get(), root, type_of<T>(), std::data(data), std::size(data), &part);
        return View<T[]>({part, count * sizeof(T), type_of<T>()->id, 0});
    }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_group_canceller, get())); }

private:
    std::pair<size_t, size_t> place() const {
        std::pair<size_t, size_t> found;
        return detail::check(rs_group_place(get(), &found.first, &found.second)), found;
    }
    template <class F, class C, class... A> void in_place(F collective, C &data, A... first) {
        detail::check(collective(get(), first..., type_of<detail::Item<C>>(), std::data(data), std::size(data)));
    }
    template <class F, class I, class O, class... A> void across(F collective, const I &input, O &output, A... first) {
        static_assert(std::is_same_v<detail::Item<const I>, detail::Item<O>>, "the input and the output must have one type");
        detail::check(collective(get(), first..., type_of<detail::Item<O>>(), std::data(input), std::size(input), std::data(output), std::size(output)));
    }
};

// Ids are any vector, array or span of uint64_t, and values one of float.
struct Table : detail::Handle<rs_table, rs_table_close> {
    explicit Table(const std::string &name, const Options &options = {})
        : Handle(detail::out<rs_table *>(rs_table_open, name.c_str(), &options)) {}

    size_t find(const std::string &name) { return detail::out<size_t>(rs_table_find, get(), name.c_str()); }
    // Rows and columns.
    std::pair<size_t, size_t> shape(size_t index = 0) {
        std::pair<size_t, size_t> found;
        return detail::check(rs_table_shape(get(), index, &found.first, &found.second)), found;
    }
    template <class I, class V> void pull(const I &ids, V &values, size_t index = 0) {
        detail::check(rs_pull(get(), index, std::data(ids), std::size(ids), std::data(values), std::size(values)));
    }
    template <class I, class V> void push(uint32_t how, const I &ids, const V &values, size_t index = 0) {
        detail::check(rs_push(get(), index, how, std::data(ids), std::size(ids), std::data(values), std::size(values)));
    }
    void flush() { detail::check(rs_flush(get())); }
    Canceller canceller() { return Canceller(detail::out<rs_canceller *>(rs_table_canceller, get())); }
};

struct Recording : detail::Handle<rs_recording, rs_recording_close> {
    explicit Recording(const std::string &folder) : Handle(detail::out<rs_recording *>(rs_recording_open, folder.c_str())) {}

    // Nothing at the end. A View<Any> of its message reads it. A gap throws, and reading may go on.
    std::optional<rs_recorded> read() {
        rs_recorded found;
        return detail::went_ahead(rs_recording_read(get(), &found)) ? std::optional(found) : std::nullopt;
    }
    void seek_sequence(uint64_t sequence) { detail::check(rs_recording_seek_sequence(get(), sequence)); }
    void seek_time(uint64_t time_ns) { detail::check(rs_recording_seek_time(get(), time_ns)); }
};

}  // namespace ringshard

#endif
