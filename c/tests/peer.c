// One end, for a test in another language. It prints what it meets, and may stop half way, to be killed.
#include <unistd.h>

#include "common.h"

static rs_message message;

static void stop(void) { puts("stopped"), pause(); }

// Prints why it is over.
static bool goes_on(rs_status status) {
    const rs_error *error = rs_last_error();
    if (status == RS_PEER_DIED) printf("died %u%s\n", error->peer_pid, error->may_be_served ? " served" : "");
    else if (status != RS_OK) puts(error->message);
    return status == RS_OK;
}

static void send_books(uint32_t kind) {
    rs_sender *sender;
    void *room;
    Book book = {{7, 9.5}, {{1, 1}, {2, 2}}, "ACME", -3, {0.25f, 4}};
    OK(rs_sender_open(kind, "c", NULL, &sender));
    OK(rs_sender_wait_for_receivers(sender, 1, PATIENCE));
    OK(rs_send(sender, RS_TYPE(Book), &book, sizeof book, PATIENCE));
    OK(rs_claim(sender, RS_TYPE(Book), sizeof book, PATIENCE, &room));
    stop();
}

static void outlive_a_receiver(uint32_t kind) {
    rs_sender *sender;
    OK(rs_sender_open(kind, "c", NULL, &sender));
    OK(rs_sender_wait_for_receivers(sender, 1, PATIENCE));
    puts("ready");
    while (goes_on(kind == RS_BROADCAST ? rs_sender_check(sender) : rs_send(sender, RS_TYPE(Tick), &(Tick){0}, sizeof(Tick), PATIENCE))) continue;
    rs_sender_close(sender);
}

// It stops with a tick of id 0 in its hands.
static void show(void) {
    uint64_t id = ((const Tick *)message.data)->id;
    id > 0 ? (void)printf("%d\n", (int)id) : stop();
}

static void receive(uint32_t kind) {
    rs_receiver *receiver = NULL;
    rs_work_receiver *worker = NULL;
    rs_task *task;
    OK(kind == RS_WORK_QUEUE ? rs_work_receiver_open("c", NULL, &worker) : rs_receiver_open(kind, "c", NULL, &receiver));
    puts("ready");
    while (receiver && goes_on(rs_recv(receiver, RS_TYPE(Tick), PATIENCE, &message))) show();
    while (worker && goes_on(rs_work_recv(worker, RS_TYPE(Tick), PATIENCE, &message, &task))) show(), OK(rs_task_ack(task));
    rs_receiver_close(receiver), rs_work_receiver_close(worker);
}

static void serve(void) {
    rs_server *server;
    rs_caller caller;
    OK(rs_server_open("c", NULL, &server));
    puts("ready");
    while (goes_on(rs_server_recv(server, RS_TYPE(Tick), PATIENCE, &message, &caller)))
        show(), OK(rs_reply(server, &caller, RS_TYPE(Tick), message.data, message.size, PATIENCE));
    rs_server_close(server);
}

static void call(void) {
    rs_client *client;
    OK(rs_client_open("c", NULL, &client));
    for (Tick tick = {1, 0}; goes_on(rs_call(client, RS_TYPE(Tick), &tick, sizeof tick, RS_TYPE(Tick), PATIENCE, &message)); tick.id++) show();
    rs_client_close(client);
}

static void rank(void) {
    rs_group *group;
    float data[2] = {1, 2}, both[4];
    size_t place, size;
    OK(rs_group_open("c", 2, 1, NULL, &group));
    OK(rs_all_reduce(group, RS_SUM, RS_TYPE(float), data, 2));
    FAILS(rs_all_reduce(group, 0, RS_TYPE(float), data, 2), RS_INVALID, "no reduction");
    FAILS(rs_broadcast(group, 0, RS_TYPE(Tick), both, 1), RS_INVALID, "takes numbers");
    FAILS(rs_all_gather(group, RS_TYPE(float), both + 1, 2, both, 4), RS_INVALID, "overlap");
    printf("%g %g\n", data[0], data[1]);
    EXPECT(!goes_on(rs_barrier(group)) && rs_last_error()->peer_rank == 0);
    OK(rs_regroup(group));
    OK(rs_group_place(group, &place, &size));
    EXPECT(place == 0 && size == 1);
    rs_group_close(group);
}

int main(int count, char **arguments) {
    uint32_t kind = count > 2 ? (uint32_t)atoi(arguments[2]) : 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(arguments[1], "send")) send_books(kind);
    if (!strcmp(arguments[1], "outlive")) outlive_a_receiver(kind);
    if (!strcmp(arguments[1], "receive")) receive(kind);
    if (!strcmp(arguments[1], "serve")) serve();
    if (!strcmp(arguments[1], "call")) call();
    if (!strcmp(arguments[1], "rank")) rank();
}
