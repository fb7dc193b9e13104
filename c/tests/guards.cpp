// The C++ header. It needs the served table "items" of 10 by 2, and the recording "rec" of the ticks 0 to 9 of the broadcast "ticks".
#include <array>
#include <ringshard.hpp>
#include <thread>
#include <vector>

#include "common.h"

using namespace ringshard;
using namespace std::chrono_literals;
using Floats = std::vector<float>;

static_assert(!std::is_copy_constructible_v<Sender> && !std::is_copy_constructible_v<Received<Tick>> && !std::is_copy_constructible_v<Claim<Tick>>);
static_assert(!std::is_move_assignable_v<Received<Tick>> && !std::is_move_assignable_v<Claim<Tick>>);
static_assert(std::is_nothrow_move_constructible_v<Sender> && std::is_nothrow_move_assignable_v<Receiver>);

template <class F> static Error error_of(F action) {
    try {
        action();
    } catch (const Error &error) {
        return error;
    }
    abort();
}

static void channels() {
    Sender sender(RS_BROADCAST, "b");
    Receiver receiver(RS_BROADCAST, "b");
    sender.claim<Tick>()->id = 1;
    EXPECT(!receiver.try_recv<Tick>());
    auto claim = sender.claim<float>(3);
    claim[0] = 1, claim[1] = 2;
    claim.commit(2);
    sender.send_slice(std::array{Tick{3, 0}, Tick{4, 0}});
    EXPECT(sender.try_send(Tick{5, 0}));
    EXPECT(error_of([&] { receiver.recv<Tick>(); }).status == RS_WRONG_TYPE);
    EXPECT(receiver.recv<float[]>().size() == 2);
    {
        auto any = receiver.recv<Any>();
        EXPECT(any.is<Tick>() && any.as<Tick[]>()[1].id == 4 && receiver.sequence() == 2);
    }
    uint64_t id = 0;
    EXPECT(receiver.recv_batch<Tick>(9, [&](View<Tick> tick) noexcept { id = tick->id; }) == 1 && id == 5);
    std::thread other([canceller = receiver.canceller()] { canceller.cancel(); });
    EXPECT(error_of([&] { receiver.recv<Tick>(); }).status == RS_CANCELLED);
    other.join();

    WorkReceiver worker("w");
    Sender tasks(RS_WORK_QUEUE, "w");
    tasks.send(uint32_t{6});
    EXPECT(error_of([&] { (void)worker.recv<Tick>(); }).status == RS_WRONG_TYPE);
    EXPECT(worker.recv<uint32_t>().deliveries() == 1);
    auto task = worker.try_recv<uint32_t>();
    EXPECT(**task == 6 && task->deliveries() == 2);
    task->ack();
    EXPECT(!worker.try_recv<uint32_t>());
}

static void service() {
    Client client("s");
    EXPECT(!error_of([&] { client.call<double>(1.0, 1ms); }).may_be_served);
    Server server("s");
    uint64_t second = (client.send(2.0), client.send(3.0));
    EXPECT(error_of([&] { server.recv<Tick>(); }).status == RS_WRONG_TYPE);
    rs_caller first = server.recv<double>().caller;
    auto request = server.recv<double>();
    server.reply(request.caller, *request * 2), server.reply(first, 0.0);
    auto [id, reply] = client.recv<double>();
    EXPECT(id == second && *reply == 6);
}

static void rank(int32_t place) {
    Group group("g", 2, place);
    float own = float(place);
    Floats data{own, 1}, four(4), two(2), one(1);
    group.all_gather(data, four), EXPECT((four == Floats{0, 1, 1, 1}));
    group.all_to_all(data, two), EXPECT((two == Floats{own, 1}));
    group.reduce_scatter(RS_SUM, data, one), EXPECT(one[0] == own + 1);
    group.gather(1, one, two), EXPECT(place == 0 || (two == Floats{1, 2}));
    group.reduce(0, RS_MAX, one), EXPECT(one[0] == 2);
    EXPECT(group.scatter(0, place == 0 ? Floats{5, 6} : Floats{})[0] == 5 + own);
    group.broadcast(1, data), group.all_reduce(RS_SUM, data), EXPECT((data == Floats{2, 2}));
    place == 0 ? group.send(1, Floats{8}) : (group.recv(0, one), EXPECT(one[0] == 8));
    group.barrier();
    EXPECT(group.size() == 2 && group.rank() == size_t(place));
}

static void table() {
    Table items("items");
    std::vector<uint64_t> ids{3, 9};
    Floats values{1, 2, 3, 4}, pulled(4);
    items.push(RS_ASSIGN, ids, values), items.push(RS_ADD, ids, values), items.flush();
    items.pull(ids, pulled);
    EXPECT((pulled == Floats{2, 4, 6, 8}) && items.shape().first == 10);
    EXPECT(error_of([&] { items.push(RS_ADD, ids, Floats{1}); }).status == RS_INVALID);
    EXPECT(error_of([&] { items.pull(std::array<uint64_t, 2>{0, 10}, pulled); }).status == RS_INVALID);
    EXPECT(error_of([&] { items.find("users"); }).status == RS_INVALID);
}

static void recording() {
    Recording ticks("rec");
    ticks.seek_sequence(9);
    rs_recorded last = *ticks.read();
    View<Any> any(last.message);
    EXPECT(last.sequence == 9 && any.as<Tick>()->id == 9);
    EXPECT(error_of([&] { any.as<Swapped>(); }).status == RS_MISMATCH);
    EXPECT(!ticks.read());
    ticks.seek_time(0), EXPECT(ticks.read()->sequence == 0);
    EXPECT(Receiver::catch_up("rec", 4, "ticks").recv<Tick>()->id == 4);
}

int main() {
    channels(), service(), table(), recording();
    std::thread other(rank, 1);
    rank(0), other.join();
}
