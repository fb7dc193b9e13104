// Broadcasts prices, once the strategy and the reader have come.
#include <cstdio>
#include <cstring>
#include <ringshard.hpp>

RS_MESSAGE(Tick, 1, (uint64_t, id) (double, price) (char, symbol, 8));

int main(int count, char **arguments) try {
    ringshard::Sender feed(RS_BROADCAST, "market");
    feed.wait_for_receivers(count > 1 ? std::stoul(arguments[1]) : 2);
    for (uint64_t id = 0; id < 1000; id++) {
        auto tick = feed.claim<Tick>();
        *tick = {id, 100.0 + double(id % 10), "ACME"};
        tick.commit();
    }
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
