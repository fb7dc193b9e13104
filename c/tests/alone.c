// Both ends in one process: the rules of the header, and what a wrong argument gives.
#include <poll.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

static rs_sender *sender;
static rs_receiver *receiver;
static rs_message message;
static rs_canceller *canceller;

static void send_tick(uint64_t id) { OK(rs_send(sender, RS_TYPE(Tick), &(Tick){id, 0.5}, sizeof(Tick), RS_NO_WAIT)); }
static uint64_t id_of(const rs_message *tick) { return ((const Tick *)tick->data)->id; }
static void add_id(void *sum, const rs_message *tick) { *(uint64_t *)sum += id_of(tick); }
static void add_size(void *sum, const rs_message *any) { *(uint64_t *)sum += any->size; }
static void cancel(int signal) { (void)signal, rs_cancel(canceller); }

static void wrong_arguments(void) {
    rs_sender *none = sender;
    Tick tick = {0, 0};
    rs_options options = RS_OPTIONS;
    FAILS(rs_sender_open(9, "q", NULL, &none), RS_INVALID, "no kind");
    EXPECT(none == NULL);
    FAILS(rs_sender_open(RS_QUEUE, NULL, NULL, &none), RS_INVALID, "`name` is null");
    FAILS(rs_sender_open(RS_QUEUE, "\xff", NULL, &none), RS_INVALID, "UTF-8");
    FAILS(rs_sender_open(RS_QUEUE, "q", NULL, NULL), RS_INVALID, "`out` is null");
    FAILS(rs_sender_open(RS_BROADCAST, "q", NULL, &none), RS_MISMATCH, "queue");
    FAILS(rs_send(NULL, RS_TYPE(Tick), &tick, sizeof tick, 0), RS_INVALID, "`sender` is null");
    FAILS(rs_send(sender, NULL, &tick, sizeof tick, 0), RS_INVALID, "`type` is null");
    FAILS(rs_send(sender, RS_TYPE(Tick), NULL, sizeof tick, 0), RS_INVALID, "`data` is null");
    FAILS(rs_send(sender, RS_TYPE(Tick), &tick, 8, 0), RS_INVALID, "cannot have 8");
    FAILS(rs_send(sender, RS_SLICE(char), &tick, SIZE_MAX, 0), RS_INVALID, "cannot be");
    FAILS(rs_commit(sender, 0), RS_INVALID, "no open claim");
    FAILS(rs_recv(receiver, NULL, 0, NULL), RS_INVALID, "`out` is null");
    FAILS(rs_recv_batch(receiver, NULL, 1, 0, NULL, NULL, &(size_t){0}), RS_INVALID, "`handler` is null");
    FAILS(rs_task_ack(NULL), RS_INVALID, "null");
    rs_sender_close(NULL), rs_cancel(NULL);

    rs_field fields[] = {{"a", RS_TYPE(uint8_t), 0, 0}, {"b", RS_TYPE(uint64_t), 0, 0}};
    rs_type padded = {"Padded", fields, 2, 9, 16, 8, false, 0, NULL};
    FAILS(rs_send(sender, &padded, &tick, 16, 0), RS_INVALID, "padding before `b`");
    fields[0].of = &padded;
    FAILS(rs_send(sender, &padded, &tick, 16, 0), RS_INVALID, "nests");

    options.size = 0;
    FAILS(rs_sender_open(RS_QUEUE, "q", &options, &none), RS_INVALID, "RS_OPTIONS");
    struct { rs_options known; uint64_t later; } newer = {RS_OPTIONS, 1};
    newer.known.size = sizeof newer;
    FAILS(rs_sender_open(RS_QUEUE, "q", &newer.known, &none), RS_INVALID, "upgrade");
    newer.later = 0;
    OK(rs_sender_open(RS_QUEUE, "other", &newer.known, &none));
    rs_sender_close(none);
}

static void types_and_claims(void) {
    void *room;
    FAILS(rs_claim(sender, RS_SLICE(char), 1 << 20, 0, &room), RS_TOO_LARGE, "cannot fit");
    OK(rs_claim(sender, RS_TYPE(Tick), sizeof(Tick), 0, &room));
    OK(rs_abort(sender));
    OK(rs_claim(sender, RS_SLICE(Tick), 3 * sizeof(Tick), 0, &room));
    memcpy(room, (Tick[]){{4, 0}, {5, 0}}, 2 * sizeof(Tick));
    FAILS(rs_send(sender, RS_SLICE(char), NULL, 0, 0), RS_INVALID, "open claim");
    FAILS(rs_commit(sender, 4 * sizeof(Tick)), RS_INVALID, "cannot be committed");
    FAILS(rs_commit(sender, 7), RS_INVALID, "cannot have 7");
    OK(rs_commit(sender, 2 * sizeof(Tick)));
    FAILS(rs_recv(receiver, RS_TYPE(Tick), 0, &message), RS_WRONG_TYPE, "32 bytes");
    FAILS(rs_recv(receiver, RS_SLICE(double), 0, &message), RS_WRONG_TYPE, "Tick{id:u64,price:f64}");
    FAILS(rs_recv(receiver, RS_SLICE(Swapped), 0, &message), RS_MISMATCH, "Swapped{price:f64,id:u64}");
    OK(rs_recv(receiver, NULL, 0, &message));
    OK(rs_message_check(&message, RS_SLICE(Tick)));
    FAILS(rs_message_check(&message, RS_TYPE(Tick)), RS_WRONG_TYPE, "32 bytes");
    FAILS(rs_message_check(&message, RS_SLICE(Swapped)), RS_MISMATCH, "other fields");
    EXPECT(message.size == 32 && id_of(&message) == 4);
    uint64_t stamp;
    OK(rs_receiver_stamp(receiver, &stamp));
    EXPECT(stamp > 0);
    OK(rs_send(sender, RS_TYPE(Wide), &(Wide){{6}}, sizeof(Wide), 0));
    OK(rs_recv(receiver, RS_TYPE(Wide), 0, &message));
    EXPECT(((const Wide *)message.data)->values[0] == 6);
}

static void batches(void) {
    uint64_t sum = 0, skipped;
    size_t count;
    for (uint64_t id = 1; id <= 10; id++) send_tick(id);
    OK(rs_send(sender, RS_SLICE(char), "abc", 3, 0));
    OK(rs_recv_batch(receiver, RS_TYPE(Tick), 4, 0, add_id, &sum, &count));
    EXPECT(count == 4 && sum == 10);
    while (rs_recv_batch(receiver, RS_SLICE(Tick), 100, 0, add_id, &sum, &count) == RS_OK) continue;
    EXPECT(rs_last_error()->status == RS_WRONG_TYPE && sum == 55);
    OK(rs_recv_batch(receiver, NULL, 100, 0, add_size, &sum, &count));
    EXPECT(count == 1 && sum == 58);
    for (uint64_t id = 1; id <= 3; id++) send_tick(id);
    OK(rs_receiver_skip_to_latest(receiver, &skipped));
    OK(rs_recv(receiver, RS_TYPE(Tick), 0, &message));
    EXPECT(skipped == 2 && id_of(&message) == 3);
}

static void waits(void) {
    struct pollfd wanted = {.events = POLLIN};
    OK(rs_receiver_fd(receiver, &wanted.fd));
    FAILS(rs_recv(receiver, NULL, 1000, &message), RS_TIMED_OUT, "waiting for a message");
    FAILS(rs_recv(receiver, NULL, RS_NO_WAIT, &message), RS_EMPTY, "no message");
    send_tick(1);
    EXPECT(poll(&wanted, 1, 60000) == 1);
    OK(rs_sender_fd(sender, &wanted.fd));
    while (rs_send(sender, RS_TYPE(float), &(float){1}, 4, RS_NO_WAIT) == RS_OK) continue;
    EXPECT(rs_last_error()->status == RS_FULL);
    while (rs_recv(receiver, NULL, RS_NO_WAIT, &message) == RS_OK) continue;
    EXPECT(poll(&wanted, 1, 60000) == 1);

    int status;
    if (fork() == 0) _exit(rs_send(sender, RS_TYPE(float), &(float){1}, 4, 0));
    EXPECT(wait(&status) > 0 && WEXITSTATUS(status) == RS_FORKED);

    OK(rs_receiver_canceller(receiver, &canceller));
    signal(SIGALRM, cancel);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 20000}}, NULL);
    EXPECT(rs_recv(receiver, NULL, RS_FOREVER, &message) == RS_CANCELLED);
}

// A small message that is like the last takes a shortcut, which must skip no check.
static void repeats(void) {
    char bytes[80];
    void *room;
    int status;
    for (size_t index = 0; index < sizeof bytes; index++) bytes[index] = (char)index;
    for (size_t step = 0; step < 3 * 73; step++) {
        OK(rs_send(sender, RS_SLICE(char), bytes + step % 3, step / 3, 0));
        OK(rs_recv(receiver, RS_SLICE(char), 0, &message));
        EXPECT(message.size == step / 3 && memcmp(message.data, bytes + step % 3, message.size) == 0);
    }
    Tick tick = {1, 0.5};
    send_tick(1);
    FAILS(rs_send(sender, RS_TYPE(Tick), NULL, sizeof tick, 0), RS_INVALID, "`data` is null");
    send_tick(2);
    FAILS(rs_send(sender, RS_TYPE(Tick), &tick, 8, 0), RS_INVALID, "cannot have 8");
    send_tick(3);
    FAILS(rs_send(sender, RS_TYPE(Swapped), &tick, sizeof tick, 0), RS_MISMATCH, "Swapped");
    send_tick(4);
    OK(rs_claim(sender, RS_TYPE(Tick), sizeof tick, 0, &room));
    FAILS(rs_send(sender, RS_TYPE(Tick), &tick, sizeof tick, 0), RS_INVALID, "open claim");
    OK(rs_abort(sender));
    send_tick(5);
    if (fork() == 0) _exit(rs_send(sender, RS_TYPE(Tick), &tick, sizeof tick, 0));
    EXPECT(wait(&status) > 0 && WEXITSTATUS(status) == RS_FORKED);
    for (uint64_t id = 1; id <= 5; id++) {
        OK(rs_recv(receiver, RS_TYPE(Tick), 0, &message));
        EXPECT(id_of(&message) == id);
    }
    FAILS(rs_recv(receiver, NULL, RS_NO_WAIT, &message), RS_EMPTY, "no message");
}

static void fail_at_exit(void) {
    if (rs_abort(NULL) != rs_last_error()->status) _exit(1);
}

int main(void) {
    atexit(fail_at_exit);
    rs_options options = RS_OPTIONS;
    options.capacity = 4096, options.flags = RS_STAMP_ALL;
    EXPECT(rs_abi_version() == RS_ABI_VERSION && rs_last_error()->status == RS_OK);
    OK(rs_sender_open(RS_QUEUE, "q", &options, &sender));
    OK(rs_receiver_open(RS_QUEUE, "q", NULL, &receiver));
    wrong_arguments(), types_and_claims(), batches(), waits();
    rs_sender_close(sender), rs_receiver_close(receiver), rs_canceller_close(canceller);
    OK(rs_sender_open(RS_QUEUE, "unstamped", NULL, &sender));
    OK(rs_receiver_open(RS_QUEUE, "unstamped", NULL, &receiver));
    repeats();
    rs_sender_close(sender), rs_receiver_close(receiver);
}
