// ringshard: zero-copy shared-memory IPC that survives kill -9. The guide is docs/c.md.
//
// Generated from c/src and c/templates by `RINGSHARD_BLESS=1 cargo test -p ringshard-c`. Do not edit.
//
// These rules hold wherever a function's comment says nothing else.
// - A call returns RS_OK, or a failure of which rs_last_error tells more. A null pointer or a wrong size is RS_INVALID.
// - `_open` gives a handle through `out`, or null. It is the caller's, to be freed once by its `_close`, which accepts null.
// - A handle may move between threads, but one thread at a time uses it. After a fork, the child opens its own.
// - Arguments stay the caller's, and no pointer to them is kept. Names are UTF-8.
// - `timeout_ns` is RS_FOREVER, RS_NO_WAIT or nanoseconds. Signals do not end a wait; rs_cancel does.

#ifndef RINGSHARD_H
#define RINGSHARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>


// The ABI of this header: its major version in the high half, and in the low a count that rises with each addition.
#define RS_ABI_VERSION 65536

// A timeout that never ends.
#define RS_FOREVER -1

// A timeout that gives RS_EMPTY or RS_FULL in place of a wait.
#define RS_NO_WAIT 0

#define RS_SUM 1

#define RS_PRODUCT 2

#define RS_MIN 3

#define RS_MAX 4

#define RS_MEAN 5

// The lowest rank that is free.
#define RS_ANY_RANK -1

// Many senders, and one receiver that gets all.
#define RS_QUEUE 1

// One sender, and many receivers that each get all.
#define RS_BROADCAST 2

// Many senders, and many receivers of which one gets each message.
#define RS_WORK_QUEUE 3

// Never sleep in a wait.
#define RS_SPIN (1 << 0)

// Wait for new peers where a call would give RS_CLOSED.
#define RS_KEEP_OPEN (1 << 1)

// Keep the rings in memory, with mlock.
#define RS_LOCK_MEMORY (1 << 2)

// Let the file's group use a segment that this process creates.
#define RS_GROUP_ACCESS (1 << 3)

// A broadcast's receiver: never hold the sender back, and count what is missed.
#define RS_LOSSY (1 << 4)

// A broadcast's sender: admit only such receivers.
#define RS_LOSSY_ONLY (1 << 5)

// A broadcast's receiver: start at the last message sent, and not the next.
#define RS_FROM_LATEST (1 << 6)

// A service: never give a request to a second server.
#define RS_AT_MOST_ONCE (1 << 7)

// A sender: give every message its time, and not only a sample.
#define RS_STAMP_ALL (1 << 8)

// A sender: give none its time.
#define RS_STAMP_NONE (1 << 9)

// Replaces the rows.
#define RS_ASSIGN 1

// Adds to the rows.
#define RS_ADD 2

// Takes a step of the table's optimizer.
#define RS_GRADIENT 3

// What a call returns. Later versions may add failures.
typedef enum rs_status {
  RS_OK = 0,
  // What has no code of its own. The message says what.
  RS_OTHER = 2147483647,
  // With RS_NO_WAIT: there is no message. In a recording: there is no more.
  RS_EMPTY = 1,
  // With RS_NO_WAIT: there is no room.
  RS_FULL = 2,
  RS_TIMED_OUT = 3,
  // The other end has closed, and has left nothing.
  RS_CLOSED = 4,
  // Given once for each death, after that peer's messages. The handle still works.
  RS_PEER_DIED = 5,
  RS_PEER_LEFT = 6,
  RS_CANCELLED = 7,
  RS_TOO_LARGE = 8,
  // The next message has another type or size. It is still there.
  RS_WRONG_TYPE = 9,
  // Another process has other options, or another layout for a type.
  RS_MISMATCH = 10,
  RS_UNSUPPORTED = 11,
  RS_BUSY = 12,
  RS_NO_SPACE = 13,
  RS_CORRUPT = 14,
  RS_REMOVED = 15,
  // The handle was opened before a fork, by the parent.
  RS_FORKED = 16,
  // An argument is wrong.
  RS_INVALID = 17,
  RS_IO = 18,
  // Messages are missing at this place in a recording.
  RS_GAP = 19,
} rs_status;

// Ends one handle's waits. It may outlive that handle, and any number of threads may use it at once.
typedef struct rs_canceller rs_canceller;

// Asks a service.
typedef struct rs_client rs_client;

// A rank of a group. All ranks call the same collectives in the same order. `type` is that of a number, counts are in numbers, and
// an input must not overlap an output. After RS_PEER_DIED, the rest call rs_regroup and go on.
typedef struct rs_group rs_group;

// Receives on a queue or a broadcast.
typedef struct rs_receiver rs_receiver;

// Reads what `ringshard record` has written.
typedef struct rs_recording rs_recording;

// Sends on a queue, a broadcast or a work queue. While there is room, a call makes no system call and learns nothing of the
// receivers. One that must wait gives RS_PEER_DIED or RS_CLOSED if they have gone, except on a broadcast.
typedef struct rs_sender rs_sender;

// Answers a service's clients. One process at a time is its server.
typedef struct rs_server rs_server;

// A table that `ringshard shard` or another program serves, or a collection of them. `index` is 0 for a table on its own. Ids are
// row numbers or keys, and values are floats however the rows are stored.
typedef struct rs_table rs_table;

// A message of a work queue that this process holds. Any thread may end it, even after its receiver has closed. If the process
// dies first, it is delivered again.
typedef struct rs_task rs_task;

// Receives on a work queue.
typedef struct rs_work_receiver rs_work_receiver;

// Why a call failed. Later versions may add fields.
typedef struct rs_error {
  // What happened and what to do, in UTF-8.
  const char *message;
  enum rs_status status;
  // That of the peer who died, left or was waited for; or 0.
  uint32_t peer_pid;
  // Its rank in a group, or -1.
  int32_t peer_rank;
  // For RS_IO, the errno; or 0.
  int32_t os_error;
  // After rs_call: whether a server may have acted on the request.
  bool may_be_served;
} rs_error;

// Start from `rs_options options = RS_OPTIONS;`, or pass null. Zero stands for each default. Later versions may add fields.
typedef struct rs_options {
  // sizeof(rs_options)
  size_t size;
  // The folder of segments. The default is $RINGSHARD_DIR, or else the user's own in /dev/shm.
  const char *dir;
  // A ring's bytes. The default is that of the channel if it exists, or else 1 MiB.
  size_t capacity;
  // Senders, or a service's clients.
  size_t max_senders;
  size_t max_receivers;
  // For a channel, how long to wait for a free place. For a group or a table, the bound of each wait.
  uint64_t timeout_ns;
  // RS_SPIN and the like, joined with |.
  uint64_t flags;
} rs_options;

// A struct's field. It starts where the one before ends.
typedef struct rs_field {
  const char *name;
  const struct rs_type *of;
  // An array's length, or 0.
  uint32_t count;
  // Zero.
  uint32_t reserved;
} rs_field;

// A message type: RS_TYPE(name) for one value, RS_SLICE(name) for any number. RS_MESSAGE defines both. A language without
// macros fills one in, with a null `cache`, and never changes it. Any thread may use it.
typedef struct rs_type {
  const char *name;
  // Null for a number.
  const struct rs_field *fields;
  uint32_t field_count;
  int32_t id;
  uint32_t size;
  uint32_t align;
  bool is_slice;
  // Zero.
  uint32_t reserved;
  // The library's.
  void *cache;
} rs_type;

// A message, read in place. Its bytes are the channel's, and must not be written.
typedef struct rs_message {
  // Aligned for its type.
  const void *data;
  size_t size;
  int32_t type_id;
  // For rs_message_check.
  uint32_t fingerprint;
} rs_message;

// It must not call its receiver, throw or jump out. The message is valid until it returns.
typedef void (*rs_handler)(void *context, const struct rs_message *message);

// A message of a recording.
typedef struct rs_recorded {
  // Check it with rs_message_check.
  struct rs_message message;
  uint64_t sequence;
  // In nanoseconds since 1970. It never falls.
  uint64_t time_ns;
  // The same, by its sender's stamp; or 0.
  uint64_t stamp_ns;
  // The number of its sender's ring.
  uint32_t sender;
  uint32_t sender_pid;
} rs_recorded;

// Whom to answer. It may be copied, and kept for a later reply.
typedef struct rs_caller {
  // The library's.
  uint64_t words[3];
  // Whether an earlier server took this request, and died.
  bool is_redelivered;
} rs_caller;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The ABI of the library that is loaded. A program can use it if the high half is that of RS_ABI_VERSION and the low no less.
uint32_t rs_abi_version(void);

// Makes its handle's present wait, and each later one, fail with RS_CANCELLED. A signal handler may call it.
void rs_cancel(const struct rs_canceller *canceller);

void rs_canceller_close(struct rs_canceller *canceller);

// This thread's last failure. It is never null, and is the library's: valid until this thread next fails, or ends.
const struct rs_error *rs_last_error(void);

// Joins a group of 1 to 256 ranks, and returns when all have. With a null `name`, the name, size and rank are those that
// `ringshard run` or torchrun has put into the environment.
enum rs_status rs_group_open(const char *name,
                             size_t size,
                             int32_t rank,
                             const struct rs_options *options,
                             struct rs_group **out);

void rs_group_close(struct rs_group *group);

// This member's rank and the number of ranks, which rs_regroup changes.
enum rs_status rs_group_place(struct rs_group *group, size_t *rank, size_t *size);

enum rs_status rs_barrier(struct rs_group *group);

// Copies the root's `data` over every other rank's.
enum rs_status rs_broadcast(struct rs_group *group, size_t root, struct rs_type *type, void *data, size_t count);

// Replaces every rank's `data` with the combination of all. `how` is RS_SUM or the like.
enum rs_status rs_all_reduce(struct rs_group *group, uint32_t how, struct rs_type *type, void *data, size_t count);

// As rs_all_reduce, for the root's `data` alone.
enum rs_status rs_reduce(struct rs_group *group,
                         size_t root,
                         uint32_t how,
                         struct rs_type *type,
                         void *data,
                         size_t count);

// Combines every rank's `input`, and gives each its part. The first `input_count % size` ranks get one number more than the rest.
enum rs_status rs_reduce_scatter(struct rs_group *group,
                                 uint32_t how,
                                 struct rs_type *type,
                                 const void *input,
                                 size_t input_count,
                                 void *output,
                                 size_t output_count);

// Puts every rank's `input` into the root's `output`, by rank. The others' may be null.
enum rs_status rs_gather(struct rs_group *group,
                         size_t root,
                         struct rs_type *type,
                         const void *input,
                         size_t input_count,
                         void *output,
                         size_t output_count);

// Puts every rank's `input` into every rank's `output`, by rank.
enum rs_status rs_all_gather(struct rs_group *group,
                             struct rs_type *type,
                             const void *input,
                             size_t input_count,
                             void *output,
                             size_t output_count);

// Cuts `input` into equal parts, one for each rank, and puts the parts for this rank into `output`, by rank.
enum rs_status rs_all_to_all(struct rs_group *group,
                             struct rs_type *type,
                             const void *input,
                             size_t input_count,
                             void *output,
                             size_t output_count);

// Splits the root's `data` evenly among all ranks; the others' may be null. This rank's part is valid until the group's next call,
// and on the root may lie in `data`.
enum rs_status rs_scatter(struct rs_group *group,
                          size_t root,
                          struct rs_type *type,
                          const void *data,
                          size_t count,
                          const void **part,
                          size_t *part_count);

// Sends to one rank.
enum rs_status rs_group_send(struct rs_group *group, size_t to, struct rs_type *type, const void *data, size_t count);

// Receives exactly `count` numbers from one rank.
enum rs_status rs_group_recv(struct rs_group *group, size_t from, struct rs_type *type, void *data, size_t count);

// Goes on without the ranks that have died or left. Every other rank calls it, and then repeats the collective that failed, with its
// data written anew.
enum rs_status rs_regroup(struct rs_group *group);

enum rs_status rs_group_canceller(struct rs_group *group, struct rs_canceller **out);

// Whether a message that was received with a null type may be read as this one: RS_OK, RS_WRONG_TYPE, or RS_MISMATCH if its
// sender has other fields under the same id.
enum rs_status rs_message_check(const struct rs_message *message,
                                struct rs_type *type);

// Joins the channel of this name, and creates it if it is missing. `kind` is RS_QUEUE or RS_BROADCAST.
enum rs_status rs_receiver_open(uint32_t kind,
                                const char *name,
                                const struct rs_options *options,
                                struct rs_receiver **out);

void rs_receiver_close(struct rs_receiver *receiver);

// Gives the next message, which must be of `type` unless that is null. It is valid until this receiver releases, receives, skips
// or closes. If the process dies first, a queue's next receiver gets it again.
enum rs_status rs_recv(struct rs_receiver *receiver,
                       struct rs_type *type,
                       int64_t timeout_ns,
                       struct rs_message *out);

// Frees the space of the last message now.
enum rs_status rs_release(struct rs_receiver *receiver);

// Waits for a message, and calls `handler` for it and for some that are ready behind it, up to `max`. This is the fastest way.
enum rs_status rs_recv_batch(struct rs_receiver *receiver,
                             struct rs_type *type,
                             size_t max,
                             int64_t timeout_ns,
                             rs_handler handler,
                             void *context,
                             size_t *count);

// When the message that is held was committed, in nanoseconds of CLOCK_MONOTONIC; or 0 if its sender did not stamp it.
enum rs_status rs_receiver_stamp(struct rs_receiver *receiver, uint64_t *out);

// Drops all that is unread but each sender's newest message, and says how many that was.
enum rs_status rs_receiver_skip_to_latest(struct rs_receiver *receiver, uint64_t *out);

// How many messages a lossy receiver has missed so far.
enum rs_status rs_receiver_missed(struct rs_receiver *receiver, uint64_t *out);

// The sequence of a broadcast's next message, for rs_recording_catch_up.
enum rs_status rs_receiver_sequence(struct rs_receiver *receiver, uint64_t *out);

// A descriptor for epoll that becomes readable when a message may have come, or a death. Receive with RS_NO_WAIT until RS_EMPTY,
// which arms it. It is the receiver's: never read or close it.
enum rs_status rs_receiver_fd(struct rs_receiver *receiver,
                              int *out);

enum rs_status rs_receiver_canceller(struct rs_receiver *receiver, struct rs_canceller **out);

enum rs_status rs_recording_open(const char *folder, struct rs_recording **out);

void rs_recording_close(struct rs_recording *recording);

// Gives the next message, which is valid until this recording's next call; or RS_EMPTY at the end. After RS_GAP or RS_CORRUPT,
// which say what is missing, read on.
enum rs_status rs_recording_read(struct rs_recording *recording,
                                 struct rs_recorded *out);

// Makes the next message the first with this sequence or a later one.
enum rs_status rs_recording_seek_sequence(struct rs_recording *recording, uint64_t sequence);

// Makes the next message the first at this time or later.
enum rs_status rs_recording_seek_time(struct rs_recording *recording, uint64_t time_ns);

// Opens a receiver of the broadcast `name` that reads its recording from `sequence` on and then the live ring, with each message once.
enum rs_status rs_recording_catch_up(const char *folder,
                                     uint64_t sequence,
                                     const char *name,
                                     const struct rs_options *options,
                                     struct rs_receiver **out);

// Joins the channel of this name, and creates it if it is missing. `kind` is RS_QUEUE, RS_BROADCAST or RS_WORK_QUEUE.
enum rs_status rs_sender_open(uint32_t kind,
                              const char *name,
                              const struct rs_options *options,
                              struct rs_sender **out);

// Aborts an open claim too.
void rs_sender_close(struct rs_sender *sender);

// Sends a copy of `size` bytes.
enum rs_status rs_send(struct rs_sender *sender,
                       struct rs_type *type,
                       const void *data,
                       size_t size,
                       int64_t timeout_ns);

// Gives `size` bytes to write in place. They hold stale data, and are the caller's until rs_commit or rs_abort, one of which must
// be the sender's next call. If the process dies first, nothing is sent.
enum rs_status rs_claim(struct rs_sender *sender,
                        struct rs_type *type,
                        size_t size,
                        int64_t timeout_ns,
                        void **out);

// Sends the first `size` bytes of the claim. If that is a wrong size, the claim stays open.
enum rs_status rs_commit(struct rs_sender *sender, size_t size);

// Gives up the open claim, if there is one.
enum rs_status rs_abort(struct rs_sender *sender);

// Waits until so many receivers are attached.
enum rs_status rs_sender_wait_for_receivers(struct rs_sender *sender, size_t count, int64_t timeout_ns);

// Asks the kernel about the receivers now, and gives RS_PEER_DIED once for each that has died.
enum rs_status rs_sender_check(struct rs_sender *sender);

// The size of the largest message that the channel can carry.
enum rs_status rs_sender_max_size(struct rs_sender *sender, size_t *out);

// A descriptor for epoll, as rs_receiver_fd: it is readable when there may be room, and RS_FULL arms it.
enum rs_status rs_sender_fd(struct rs_sender *sender, int *out);

enum rs_status rs_sender_canceller(struct rs_sender *sender, struct rs_canceller **out);

enum rs_status rs_client_open(const char *name, const struct rs_options *options, struct rs_client **out);

void rs_client_close(struct rs_client *client);

// Sends a request and waits for its reply, which is valid until this client calls, receives, releases or closes. Replies to earlier
// requests are dropped. The timeout bounds the wait for room, and then that for the reply.
// After a failure, rs_last_error says whether the request may have been served.
enum rs_status rs_call(struct rs_client *client,
                       struct rs_type *type,
                       const void *data,
                       size_t size,
                       struct rs_type *reply_type,
                       int64_t timeout_ns,
                       struct rs_message *reply);

// Sends a request and does not wait for its reply. `request` gets its id.
enum rs_status rs_client_send(struct rs_client *client,
                              struct rs_type *type,
                              const void *data,
                              size_t size,
                              int64_t timeout_ns,
                              uint64_t *request);

// Gives the next reply, valid as that of rs_call, and the id of its request.
enum rs_status rs_client_recv(struct rs_client *client,
                              struct rs_type *type,
                              int64_t timeout_ns,
                              struct rs_message *reply,
                              uint64_t *request);

enum rs_status rs_client_release(struct rs_client *client);

// As rs_receiver_fd, for replies.
enum rs_status rs_client_fd(struct rs_client *client, int *out);

enum rs_status rs_client_canceller(struct rs_client *client, struct rs_canceller **out);

enum rs_status rs_server_open(const char *name, const struct rs_options *options, struct rs_server **out);

void rs_server_close(struct rs_server *server);

// Gives the next request, which is valid until this server receives, releases or closes. If the process dies first, the next server
// gets it again.
enum rs_status rs_server_recv(struct rs_server *server,
                              struct rs_type *type,
                              int64_t timeout_ns,
                              struct rs_message *request,
                              struct rs_caller *caller);

// Sends a copy of a reply. A caller may get any number, now or later. If it has gone, they are dropped.
enum rs_status rs_reply(struct rs_server *server,
                        const struct rs_caller *caller,
                        struct rs_type *type,
                        const void *data,
                        size_t size,
                        int64_t timeout_ns);

enum rs_status rs_server_release(struct rs_server *server);

// As rs_receiver_fd, for requests.
enum rs_status rs_server_fd(struct rs_server *server, int *out);

enum rs_status rs_server_canceller(struct rs_server *server, struct rs_canceller **out);

// Opens one that exists.
enum rs_status rs_table_open(const char *name, const struct rs_options *options, struct rs_table **out);

// Flush first, to be sure that the pushes have been applied.
void rs_table_close(struct rs_table *table);

// The index of a collection's table.
enum rs_status rs_table_find(struct rs_table *table, const char *name, size_t *out);

enum rs_status rs_table_shape(struct rs_table *table, size_t index, size_t *rows, size_t *columns);

// Copies rows out of shared memory, each of them whole.
enum rs_status rs_pull(struct rs_table *table,
                       size_t index,
                       const uint64_t *ids,
                       size_t id_count,
                       float *values,
                       size_t value_count);

// Sends an update to the shards, and does not wait for them. `how` is RS_ASSIGN, RS_ADD or RS_GRADIENT.
enum rs_status rs_push(struct rs_table *table,
                       size_t index,
                       uint32_t how,
                       const uint64_t *ids,
                       size_t id_count,
                       const float *values,
                       size_t value_count);

// Waits until all of this handle's pushes have been applied.
enum rs_status rs_flush(struct rs_table *table);

// For pushes and flushes.
enum rs_status rs_table_canceller(struct rs_table *table, struct rs_canceller **out);

enum rs_status rs_work_receiver_open(const char *name, const struct rs_options *options, struct rs_work_receiver **out);

void rs_work_receiver_close(struct rs_work_receiver *receiver);

// As rs_recv, but the message is valid until its task ends with rs_task_ack or rs_task_close. Several may be held.
enum rs_status rs_work_recv(struct rs_work_receiver *receiver,
                            struct rs_type *type,
                            int64_t timeout_ns,
                            struct rs_message *message,
                            struct rs_task **out);

// Says that the work is done, and frees the task.
enum rs_status rs_task_ack(struct rs_task *task);

// Frees a task that is not done, so that it is delivered again.
void rs_task_close(struct rs_task *task);

// How often the message has been delivered, this time included.
enum rs_status rs_task_deliveries(struct rs_task *task, uint32_t *out);

// As rs_receiver_fd.
enum rs_status rs_work_receiver_fd(struct rs_work_receiver *receiver, int *out);

enum rs_status rs_work_receiver_canceller(struct rs_work_receiver *receiver, struct rs_canceller **out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#define RS_OPTIONS {sizeof(rs_options), NULL, 0, 0, 0, 0, 0}

// The type of one value, or of any number of them: a message's name, or uint8_t to uint64_t, int8_t to int64_t, float,
// double, rs_f16, rs_bf16 or char.
#define RS_TYPE(T) (&rs_types_of_##T[0])
#define RS_SLICE(T) (&rs_types_of_##T[1])

// Defines a struct and its type. A field is (type, name), or (type, name, length) for an array. An array of char is text.
// The struct must have no padding. Ids run from 1, and differ among the types of a channel.
//
//     RS_MESSAGE(Tick, 1, (uint64_t, id) (double, price) (char, symbol, 8));
#define RS_MESSAGE(T, id, fields) RS_MESSAGE_ALIGNED(T, id, 1, fields)

// As RS_MESSAGE, aligned to at least so many bytes, up to 64.
#define RS_MESSAGE_ALIGNED(T, id, align, fields)                                                                  \
    typedef struct __attribute__((aligned(align))) T { RS_END_(RS_MEMBERS_A_ fields) } T;                         \
    RS_GLOBAL_ const rs_field rs_fields_of_##T[] = {RS_END_(RS_FIELDS_A_ fields)};                                \
    RS_DESCRIBE_(T, #T, id, rs_fields_of_##T, sizeof rs_fields_of_##T / sizeof(rs_field))                         \
    RS_ASSERT_(sizeof(T) == 0 RS_END_(RS_SIZES_A_ fields), #T " has padding: reorder its fields, or add one")

// What follows serves those macros. Each pair calls the other until the fields run out.
#define RS_END_(...) RS_PASTE_END_(__VA_ARGS__)
#define RS_PASTE_END_(...) __VA_ARGS__##END
#define RS_PICK_(a, b, c, chosen, ...) chosen
#define RS_ONE_(T, name) T name;
#define RS_MANY_(T, name, length) T name[length];
#define RS_MEMBERS_A_(...) RS_PICK_(__VA_ARGS__, RS_MANY_, RS_ONE_, ~)(__VA_ARGS__) RS_MEMBERS_B_
#define RS_MEMBERS_B_(...) RS_PICK_(__VA_ARGS__, RS_MANY_, RS_ONE_, ~)(__VA_ARGS__) RS_MEMBERS_A_
#define RS_MEMBERS_A_END
#define RS_MEMBERS_B_END
#define RS_FIELD_(T, name, length, ...) {#name, &rs_types_of_##T[0], length, 0},
#define RS_FIELDS_A_(...) RS_FIELD_(__VA_ARGS__, 0, ~) RS_FIELDS_B_
#define RS_FIELDS_B_(...) RS_FIELD_(__VA_ARGS__, 0, ~) RS_FIELDS_A_
#define RS_FIELDS_A_END
#define RS_FIELDS_B_END
#define RS_SIZE_(T, name, length, ...) + sizeof(T) * (length)
#define RS_SIZES_A_(...) RS_SIZE_(__VA_ARGS__, 1, ~) RS_SIZES_B_
#define RS_SIZES_B_(...) RS_SIZE_(__VA_ARGS__, 1, ~) RS_SIZES_A_
#define RS_SIZES_A_END
#define RS_SIZES_B_END

#ifdef __cplusplus
#define RS_GLOBAL_ inline
#define RS_ASSERT_ static_assert
#define RS_OVERLOAD_(T) inline rs_type *rs_types_of(const T *) { return rs_types_of_##T; }
#else
#define RS_GLOBAL_ static __attribute__((unused))
#define RS_ASSERT_ _Static_assert
#define RS_OVERLOAD_(T)
#endif

#define RS_DESCRIBE_(T, name, id, fields, count)                                                                  \
    RS_GLOBAL_ rs_type rs_types_of_##T[2] = {{name, fields, count, id, sizeof(T), __alignof__(T), false, 0, NULL}, \
                                             {name, fields, count, id, sizeof(T), __alignof__(T), true, 0, NULL}}; \
    RS_OVERLOAD_(T)

typedef struct rs_f16 { uint16_t bits; } rs_f16;
typedef struct rs_bf16 { uint16_t bits; } rs_bf16;

RS_DESCRIBE_(char, "char", 0x72530001, NULL, 0)
RS_DESCRIBE_(uint8_t, "u8", 0x72530001, NULL, 0)
RS_DESCRIBE_(int8_t, "i8", 0x72530002, NULL, 0)
RS_DESCRIBE_(uint16_t, "u16", 0x72530003, NULL, 0)
RS_DESCRIBE_(int16_t, "i16", 0x72530004, NULL, 0)
RS_DESCRIBE_(uint32_t, "u32", 0x72530005, NULL, 0)
RS_DESCRIBE_(int32_t, "i32", 0x72530006, NULL, 0)
RS_DESCRIBE_(uint64_t, "u64", 0x72530007, NULL, 0)
RS_DESCRIBE_(int64_t, "i64", 0x72530008, NULL, 0)
RS_DESCRIBE_(float, "f32", 0x72530009, NULL, 0)
RS_DESCRIBE_(double, "f64", 0x7253000a, NULL, 0)
RS_DESCRIBE_(rs_f16, "f16", 0x7253000b, NULL, 0)
RS_DESCRIBE_(rs_bf16, "bf16", 0x7253000c, NULL, 0)

#endif
