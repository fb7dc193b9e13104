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
